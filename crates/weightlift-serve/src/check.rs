//! `--check`: all that can be found wrong without starting an engine.

use std::fmt;

use futures_util::future::join_all;
use serde::Serialize;
use weightlift::internal::{Size, printable};

use crate::failure::{Failure, Phase, Result};
use crate::memory::{self, Claim, Gpu, GpuMemory, Pool, Room, Rooms, Survey, Verdict, host_room};
use crate::model::Opened;
use crate::spec::{Engine, ModelSpec, Setup};

/// What was found of each model.
#[derive(Serialize)]
pub struct Checked {
    models: Vec<Finding>,
}

#[derive(Default, Serialize)]
struct Finding {
    name: String,
    engine: Option<Engine>,
    weights: Option<u64>,
    /// What its first start would reserve.
    memory: Claim,
    warnings: Vec<String>,
    error: Option<Failure>,
}

impl Checked {
    /// Whether any model is sure not to start.
    pub fn has_errors(&self) -> bool {
        self.models.iter().any(|finding| finding.error.is_some())
    }
}

pub(crate) async fn check(setup: &Setup) -> Checked {
    let survey = Survey::of(Vec::new()).await;
    // The server may be running, so what is free now says nothing.
    let whole = |total| Room { total, usable: total };
    let size = |gpu: &Gpu| if let GpuMemory::Own { total, .. } = gpu.memory { total } else { 0 };
    let gpus = (0..).zip(survey.gpus.iter().flatten()).map(|(number, gpu)| (Pool::Gpu(number), whole(size(gpu))));
    let rooms = gpus.chain([(Pool::Host, whole(host_room(survey.host, 0, setup.server.memory).total))]).collect();
    let find = async |spec: &ModelSpec| {
        let mut finding = Finding { name: spec.name.clone(), ..Finding::default() };
        finding.error = finding.fill(spec, setup, &rooms).await.err().map(|failure| failure.during(Phase::Open));
        finding
    };
    Checked { models: join_all(setup.models.iter().map(find)).await }
}

impl Finding {
    async fn fill(&mut self, ModelSpec { launch, .. }: &ModelSpec, setup: &Setup, rooms: &Rooms) -> Result<()> {
        let opened = Opened::new(launch, &setup.server.cache_dir, None).await?;
        (self.engine, self.weights) = (Some(opened.install.engine), Some(opened.weights()));
        self.warnings.extend(opened.warnings());
        memory::check_weights(&opened.install, launch, opened.weights(), rooms)?;
        let model = opened.describe(launch, &setup.server.cache_dir).await?;
        opened.check_room()?;
        let estimate = memory::estimate(&model, launch, rooms, setup.models.len() == 1, &Claim::new());
        let need = estimate.map_err(|failure| failure.during(Phase::Memory))?.need;
        if let Verdict::Go(claim) = memory::place(&need, rooms, &[], &Claim::new()) {
            self.memory = claim;
        }
        Ok(())
    }
}

impl fmt::Display for Checked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Finding { name, engine, weights, memory, warnings, error } in &self.models {
            write!(f, "{}: ", printable(name))?;
            match (error, engine.zip(*weights)) {
                (Some(failure), _) => writeln!(f, "{}", failure.to_string().replace('\n', "\n  "))?,
                (None, Some((engine, weights))) => {
                    let claims: Vec<_> =
                        memory.iter().map(|(pool, bytes)| format!("{} on {pool}", Size(*bytes))).collect();
                    writeln!(f, "ok; {engine}, {} of weights, about {}", Size(weights), claims.join(" and "))?;
                }
                (None, None) => writeln!(f, "ok")?,
            }
            warnings.iter().try_for_each(|warning| writeln!(f, "  warning: {warning}"))?;
        }
        Ok(())
    }
}
