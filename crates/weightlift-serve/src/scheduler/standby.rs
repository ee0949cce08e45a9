//! Keeps each model's standby alive. A standby is a process that has done an engine's imports, from which engines fork.
//!
//! Models with the same interpreter and environment share one, which ends when the last of them lets go of it.

use std::sync::Arc;

use super::Scheduler;
use super::policy::Input;
use super::view::StandbyView;
use crate::engines::Engine;
use crate::process::{GroupId, Standby};
use crate::spec::ModelSpec;

/// One model's hold on a standby.
#[derive(Default)]
pub(super) enum StandbySlot {
    #[default]
    Empty,
    Held {
        standby: Arc<Standby>,
        /// The bytes of host memory at which it was last measured.
        memory: u64,
    },
    /// The model's engine has failed from a standby and then started without one.
    Disabled,
}

impl StandbySlot {
    /// Lets the model use a standby again. One that it holds is kept, since its new config may need the same one.
    pub(super) fn enable(&mut self) {
        if matches!(self, Self::Disabled) {
            *self = Self::Empty;
        }
    }

    /// Replaces what the slot holds, unless it is disabled.
    pub(super) fn hold(&mut self, new: Option<Arc<Standby>>) {
        match (&*self, new) {
            (Self::Disabled, _) => {}
            (Self::Held { standby, .. }, Some(new)) if Arc::ptr_eq(standby, &new) => {}
            (_, Some(standby)) => *self = Self::Held { standby, memory: 0 },
            (_, None) => *self = Self::Empty,
        }
    }

    pub(super) fn group(&self) -> Option<GroupId> {
        match self {
            Self::Held { standby, .. } => Some(standby.group),
            Self::Empty | Self::Disabled => None,
        }
    }

    pub(super) fn set_memory(&mut self, bytes: u64) {
        if let Self::Held { memory, .. } = self {
            *memory = bytes;
        }
    }

    pub(super) fn view(&self) -> Option<StandbyView> {
        match self {
            Self::Held { standby, memory } => Some(StandbyView { state: standby.state(), memory: *memory }),
            Self::Empty | Self::Disabled => None,
        }
    }
}

impl Scheduler {
    /// Takes the result of preparing for a model's first start, unless the model's config has changed meanwhile.
    ///
    /// `found` is the engine that a start of `spec` would choose, with its standby if it has one.
    pub(crate) fn keep_standby(self: &Arc<Self>, spec: &ModelSpec, found: Option<(Engine, Option<Arc<Standby>>)>) {
        let (engine, standby) = found.unzip();
        self.send_with(|shell| {
            if let Some(slot) = shell.standbys.get_mut(&spec.name).filter(|_| shell.policy.is_current(spec)) {
                // This standby was chosen by a guess at the model's GPUs. One that a run has chosen is known to fit.
                let is_chosen_by_run = slot.group().is_some() && shell.policy.has_current_run(&spec.name);
                if !is_chosen_by_run {
                    slot.hold(standby.flatten());
                }
            }
            (engine.map(|engine| Input::EngineChosen { spec: Arc::new(spec.clone()), engine }), ())
        });
    }
}
