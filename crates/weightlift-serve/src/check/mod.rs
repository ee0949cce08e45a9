//! `weightlift serve --check`, which finds every problem that can be found without loading a model.

mod dry_run;

use std::fmt;

use dry_run::DryRuns;
use futures_util::future::join_all;
use serde::Serialize;
use weightlift::internal::{Size, printable};

use crate::engines::Engine;
use crate::failure::{Failure, Phase, Result};
use crate::memory::{
    self, Gpu, GpuMemory, MemorySnapshot, Placement, Pool, PoolCapacities, PoolCapacity, Reservation, host_room,
};
use crate::model::OpenedModel;
use crate::spec::{ModelSpec, Setup};

/// The result of checking each model.
#[derive(Serialize)]
pub struct Checked {
    models: Vec<ModelCheck>,
}

#[derive(Default, Serialize)]
struct ModelCheck {
    name: String,
    engine: Option<Engine>,
    /// The size of the weights in bytes.
    weights: Option<u64>,
    /// The memory that its first start would reserve.
    memory: Reservation,
    warnings: Vec<String>,
    error: Option<Failure>,
}

impl Checked {
    /// Whether any model is sure not to start.
    pub fn has_errors(&self) -> bool {
        self.models.iter().any(|result| result.error.is_some())
    }
}

pub(crate) async fn check(setup: &Setup) -> Checked {
    let snapshot = MemorySnapshot::of(Vec::new()).await;
    // The server may already be running and holding memory, so count all memory as free.
    let all_free = |total| PoolCapacity { total, usable: total };
    let size = |gpu: &Gpu| if let GpuMemory::Own { total, .. } = gpu.memory { total } else { 0 };
    let gpus = (0..).zip(snapshot.gpus.iter().flatten()).map(|(number, gpu)| (Pool::Gpu(number), all_free(size(gpu))));
    let capacities =
        gpus.chain([(Pool::Host, all_free(host_room(snapshot.host, 0, setup.server.memory).total))]).collect();
    let dry_runs = DryRuns::new(setup);
    let check_model = async |spec: &ModelSpec| {
        let mut result = ModelCheck { name: spec.name.clone(), ..ModelCheck::default() };
        result.error =
            result.run(spec, setup, &capacities, &dry_runs).await.err().map(|failure| failure.during(Phase::Open));
        result
    };
    Checked { models: join_all(setup.models.iter().map(check_model)).await }
}

impl ModelCheck {
    /// Does what a start would, short of fetching the weights and loading them, and records what it learns.
    async fn run(
        &mut self,
        spec @ ModelSpec { launch, .. }: &ModelSpec,
        setup: &Setup,
        capacities: &PoolCapacities,
        dry_runs: &DryRuns<'_>,
    ) -> Result<()> {
        let opened = OpenedModel::new(launch, &setup.server, None).await?;
        self.engine = Some(opened.install.engine);
        self.weights = Some(opened.weights());
        self.warnings = opened.warnings().collect();
        memory::check_weights(&opened.install, launch, opened.weights(), capacities)?;
        let model = opened.describe(launch).await?;
        // Describing it may have added some.
        self.warnings = opened.warnings().collect();
        model.adapter_errors.values().next().cloned().map_or(Ok(()), Err)?;
        opened.check_room()?;
        let estimate = memory::estimate(&model, launch, capacities, setup.models.len() == 1, &Reservation::new());
        let need = estimate.map_err(|failure| failure.during(Phase::Memory))?.need;
        if let Placement::Granted(reservation) = memory::place(&need, capacities, &[], &Reservation::new()) {
            self.memory = reservation;
        }
        self.warnings.extend(dry_runs.check(spec, &model).await?);
        Ok(())
    }
}

impl fmt::Display for Checked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for ModelCheck { name, engine, weights, memory, warnings, error } in &self.models {
            write!(f, "{}: ", printable(name))?;
            match (error, engine.zip(*weights)) {
                (Some(failure), _) => writeln!(f, "{}", failure.to_string().replace('\n', "\n  "))?,
                (None, Some((engine, weights))) => {
                    let pools: Vec<_> =
                        memory.iter().map(|(pool, bytes)| format!("{} on {pool}", Size(*bytes))).collect();
                    writeln!(f, "ok; {engine}, {} of weights, about {}", Size(weights), pools.join(" and "))?;
                }
                (None, None) => writeln!(f, "ok")?,
            }
            warnings.iter().try_for_each(|warning| writeln!(f, "  warning: {warning}"))?;
        }
        Ok(())
    }
}
