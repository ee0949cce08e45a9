//! Applies steps to one state in a fixed order, although their inputs arrive in any order.
//!
//! A file's SHA-256 is such a state, and often sets the time of a whole load or upload. So the thread that ends a step
//! goes straight on with the next. Waking another thread for each would lose milliseconds on busy cores.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use tokio::sync::oneshot;

use super::error::{Error, Result};
use super::memory::lock;

/// Owns the state, and gives out the turns to change it.
pub(crate) struct Sequencer<S> {
    shared: Arc<Shared<S>>,
    reserved: u64,
}

/// A place in the order. If it fails or is dropped, so do all the turns that have not run yet.
pub(crate) struct Turn<S> {
    shared: Arc<Shared<S>>,
    index: u64,
    has_run: bool,
}

struct Shared<S> {
    /// `None` once [`Sequencer::finish`] has taken it.
    state: Mutex<Option<S>>,
    queue: Mutex<Queue<S>>,
}

struct Queue<S> {
    /// The steps that wait only for earlier ones, by the index of their turn.
    ready: BTreeMap<u64, Step<S>>,
    next: u64,
    /// Whether a thread is running steps.
    is_running: bool,
    failure: Option<Error>,
}

type Step<S> = Box<dyn FnOnce(&mut S, &Shared<S>) + Send>;

impl<S: Send + 'static> Sequencer<S> {
    pub(crate) fn new(state: S) -> Self {
        let queue = Queue { ready: BTreeMap::new(), next: 0, is_running: false, failure: None };
        Self { shared: Arc::new(Shared { state: Mutex::new(Some(state)), queue: Mutex::new(queue) }), reserved: 0 }
    }

    /// The turn after all those that have been reserved so far.
    pub(crate) fn reserve(&mut self) -> Turn<S> {
        self.reserved += 1;
        Turn { shared: Arc::clone(&self.shared), index: self.reserved - 1, has_run: false }
    }

    /// Waits for every turn, and returns the state.
    pub(crate) async fn finish(mut self) -> Result<S> {
        self.reserve().run(Ok(()), |_, ()| Ok(())).await?;
        Ok(lock(&self.shared.state).take().expect("only this takes the state"))
    }
}

impl<S: Send + 'static> Turn<S> {
    /// Runs `step` with `input` after all earlier turns, on a thread that may block.
    ///
    /// Every turn that does not run gives the error of the first that failed, so that the cause is never hidden.
    pub(crate) async fn run<I: Send + 'static>(
        mut self,
        input: Result<I>,
        step: impl FnOnce(&mut S, I) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let input = input.map_err(|error| self.shared.fail(error))?;
        let (done, outcome) = oneshot::channel();
        self.submit(Box::new(move |state, shared| match step(state, input) {
            Ok(()) => _ = done.send(()),
            Err(error) => _ = shared.fail(error),
        }))?;
        // A step that is dropped without a failure has panicked.
        outcome.await.map_err(|_| self.shared.fail(Error::bug("a worker failed")))?;
        self.has_run = true;
        Ok(())
    }

    fn submit(&self, step: Step<S>) -> Result<()> {
        let mut queue = lock(&self.shared.queue);
        if let Some(failure) = &queue.failure {
            return Err(failure.clone());
        }
        queue.ready.insert(self.index, step);
        if queue.next == self.index && !std::mem::replace(&mut queue.is_running, true) {
            drop(queue);
            let shared = Arc::clone(&self.shared);
            tokio::task::spawn_blocking(move || shared.run_ready_steps());
        }
        Ok(())
    }
}

impl<S> Drop for Turn<S> {
    fn drop(&mut self) {
        if !self.has_run {
            self.shared.fail(Error::cancelled());
        }
    }
}

impl<S> Shared<S> {
    fn run_ready_steps(&self) {
        while let Some(step) = self.take_next_step() {
            step(lock(&self.state).as_mut().expect("no step follows the last"), self);
        }
    }

    fn take_next_step(&self) -> Option<Step<S>> {
        let queue = &mut *lock(&self.queue);
        let step = queue.ready.remove(&queue.next);
        queue.is_running = step.is_some();
        queue.next += u64::from(queue.is_running);
        step
    }

    /// Drops the steps that wait, with the memory that they hold, and returns the first failure.
    fn fail(&self, error: Error) -> Error {
        let mut queue = lock(&self.queue);
        let failure = queue.failure.get_or_insert(error).clone();
        let waiting = std::mem::take(&mut queue.ready);
        drop(queue);
        drop(waiting);
        failure
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;

    use super::*;
    use crate::base::error::ErrorCode;

    fn push(seen: &mut Vec<usize>, number: usize) -> Result<()> {
        seen.push(number);
        Ok(())
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn steps_run_in_the_order_of_their_turns() {
        let mut sequencer = Sequencer::new(Vec::new());
        let mut turns: Vec<_> = (0..500).map(|number| (number, sequencer.reserve())).collect();
        fastrand::Rng::with_seed(1).shuffle(&mut turns);
        let tasks = turns.into_iter().map(|(number, turn)| tokio::spawn(turn.run(Ok(number), push)));
        assert!(join_all(tasks).await.into_iter().all(|outcome| outcome.unwrap().is_ok()));
        assert_eq!(sequencer.finish().await.unwrap(), Vec::from_iter(0..500));
    }

    #[tokio::test]
    async fn later_turns_give_the_error_of_an_input_or_a_step_that_failed() {
        let error = || Error::new(ErrorCode::Corrupt, "it is damaged", "fetch it again");
        for input in [Ok(()), Err(error())] {
            let mut sequencer = Sequencer::new(Vec::new());
            let (first, second) = (sequencer.reserve(), sequencer.reserve());
            let (second, first) = tokio::join!(second.run(Ok(1), push), first.run(input, move |_, ()| Err(error())));
            for outcome in [first, second, sequencer.finish().await.map(drop)] {
                assert_eq!(outcome.unwrap_err().code(), ErrorCode::Corrupt);
            }
        }
    }

    #[tokio::test]
    async fn a_turn_that_is_dropped_frees_the_inputs_that_wait_for_it() {
        let mut sequencer = Sequencer::new(());
        let (first, second) = (sequencer.reserve(), sequencer.reserve());
        let input = Arc::new(());
        let (outcome, ()) =
            tokio::join!(biased; second.run(Ok(Arc::clone(&input)), |(), _| Ok(())), async { drop(first) });
        assert_eq!(outcome.unwrap_err().code(), ErrorCode::Cancelled);
        assert_eq!(Arc::strong_count(&input), 1);
    }
}
