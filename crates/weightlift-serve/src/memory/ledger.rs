//! Decides where a model goes, and which other models are evicted for it. It does no I/O and reads no clock.

use super::{Amount, MemoryNeed, Pool, PoolCapacities, Reservation};

/// What a model that holds memory is doing. Only the first two kinds may be evicted, and idle ones go first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum HolderState {
    /// It has no requests.
    Idle,
    /// It has requests, but has kept another model waiting for as long as it may.
    Overdue,
    /// It has requests, and may keep another model waiting a while longer.
    Busy,
    Starting,
    /// It is already stopping, so its memory will soon be free.
    Leaving,
}

/// A model that holds memory.
pub(crate) struct MemoryHolder<'a> {
    pub(crate) reservation: &'a Reservation,
    pub(crate) state: HolderState,
}

/// Whether a model can be given its memory.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Placement {
    /// It can start now, with this memory.
    Granted(Reservation),
    /// It must wait for this memory. The holders at these indexes are to be evicted; there are none if that would not
    /// help, or if enough are stopping already.
    Wait(Reservation, Vec<usize>),
    /// It needs this many bytes in this pool, which would have fewer even if every holder left.
    TooLarge(Pool, u64),
}

/// Chooses the GPUs and the memory for `need`. A *pool* is the host's memory, or one GPU's.
///
/// `holders` are in order of last use, the oldest first. `promised` is set aside for models that have waited longer.
pub(crate) fn place(
    need: &MemoryNeed,
    capacities: &PoolCapacities,
    holders: &[MemoryHolder<'_>],
    promised: &Reservation,
) -> Placement {
    let usable = |pool: Pool| capacities.get(&pool).map_or(0, |room| room.usable);
    // The bytes in a pool that are promised, or held by the holders whose indexes pass `includes`.
    let held = |pool: Pool, includes: &dyn Fn(usize) -> bool| {
        let reservations = (0..holders.len()).filter(|&index| includes(index)).map(|index| holders[index].reservation);
        reservations.chain([promised]).filter_map(|reservation| reservation.get(&pool)).sum::<u64>()
    };

    // Prefer a GPU that has room now, then one that will when its stopping models have gone, then one that would if
    // its idle models were evicted. Among equals, prefer the one with the most free memory.
    let mut gpus: Vec<_> = need.gpus.iter().map(|(number, amount)| (Pool::Gpu(*number), *amount)).collect();
    gpus.sort_by_key(|&(pool, Amount { least, wanted })| {
        let lacks = |includes: &dyn Fn(usize) -> bool| held(pool, includes) + wanted.min(usable(pool)) > usable(pool);
        let is_active = |index: usize| !matches!(holders[index].state, HolderState::Idle | HolderState::Leaving);
        let stays = |index: usize| holders[index].state != HolderState::Leaving;
        let free = usable(pool).saturating_sub(held(pool, &stays));
        (least > usable(pool), lacks(&|_| true), lacks(&stays), lacks(&is_active), std::cmp::Reverse(free))
    });
    let mut reservation = Reservation::new();
    for (pool, amount) in gpus.into_iter().take(need.count).chain([(Pool::Host, need.host)]) {
        if amount.least > usable(pool) {
            return Placement::TooLarge(pool, amount.least);
        }
        reservation.insert(pool, amount.wanted.min(usable(pool)));
    }

    let fits = |includes: &dyn Fn(usize) -> bool| {
        reservation.iter().all(|(&pool, bytes)| held(pool, includes) + bytes <= usable(pool))
    };
    if fits(&|_| true) {
        // Engines measure a GPU's free memory as they start, so two may not start on one together.
        let shares_gpu =
            |other: &Reservation| super::gpus_in(other).any(|number| reservation.contains_key(&Pool::Gpu(number)));
        let must_wait_for_start =
            holders.iter().any(|other| other.state == HolderState::Starting && shares_gpu(other.reservation));
        return if must_wait_for_start {
            Placement::Wait(reservation, Vec::new())
        } else {
            Placement::Granted(reservation)
        };
    }
    // Start with every holder that may be evicted. Then keep each one whose memory is not needed, trying busy ones
    // before idle ones and recently used ones before others.
    let mut evictions: Vec<_> =
        (0..holders.len()).filter(|&index| holders[index].state <= HolderState::Overdue).collect();
    evictions.sort_by_key(|&index| holders[index].state);
    let is_enough =
        |gone: &[usize]| fits(&|index| holders[index].state != HolderState::Leaving && !gone.contains(&index));
    if !is_enough(&evictions) {
        return Placement::Wait(reservation, Vec::new());
    }
    for position in (0..evictions.len()).rev() {
        let kept = evictions.remove(position);
        if !is_enough(&evictions) {
            evictions.insert(position, kept);
        }
    }
    Placement::Wait(reservation, evictions)
}

#[cfg(test)]
mod tests {
    use super::HolderState::*;
    use super::*;
    use crate::memory::PoolCapacity;

    const GPU_0: Pool = Pool::Gpu(0);
    const GPU_1: Pool = Pool::Gpu(1);

    fn exactly(bytes: u64) -> Amount {
        Amount { least: bytes, wanted: bytes }
    }

    fn on_host(host: Amount) -> MemoryNeed {
        MemoryNeed { host, gpus: Default::default(), count: 0 }
    }

    /// Every pool has 10 bytes.
    fn verdict(need: &MemoryNeed, holders: &[(Pool, u64, HolderState)], promised: &[(Pool, u64)]) -> Placement {
        let capacities = [Pool::Host, GPU_0, GPU_1].map(|pool| (pool, PoolCapacity { total: 10, usable: 10 })).into();
        let claims: Vec<_> = holders.iter().map(|&(pool, bytes, _)| Reservation::from([(pool, bytes)])).collect();
        let holders =
            claims.iter().zip(holders).map(|(reservation, &(_, _, state))| MemoryHolder { reservation, state });
        place(need, &capacities, &holders.collect::<Vec<_>>(), &promised.iter().copied().collect())
    }

    fn evicted(bytes: u64, holders: &[(u64, HolderState)]) -> Vec<usize> {
        let holders: Vec<_> = holders.iter().map(|&(bytes, state)| (Pool::Host, bytes, state)).collect();
        match verdict(&on_host(exactly(bytes)), &holders, &[]) {
            Placement::Wait(_, evictions) => evictions,
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn the_least_recently_used_idle_models_leave_and_no_more() {
        assert_eq!(evicted(4, &[(3, Overdue), (3, Idle), (3, Idle)]), [1]);
        assert_eq!(evicted(6, &[(1, Idle), (7, Idle), (1, Idle)]), [1]);
        assert_eq!(evicted(7, &[(3, Overdue), (3, Idle), (3, Overdue)]), [1, 0]);
    }

    #[test]
    fn nobody_leaves_in_vain() {
        assert_eq!(evicted(8, &[(3, Idle), (6, Busy)]), [0; 0]);
        assert_eq!(evicted(4, &[(4, Idle), (4, Leaving)]), [0; 0]);
    }

    #[test]
    fn memory_that_was_promised_is_not_given_away() {
        let need = on_host(exactly(4));
        let reservation = Reservation::from([(Pool::Host, 4)]);
        assert_eq!(verdict(&need, &[], &[(Pool::Host, 6)]), Placement::Granted(reservation.clone()));
        assert_eq!(verdict(&need, &[], &[(Pool::Host, 7)]), Placement::Wait(reservation, Vec::new()));
    }

    #[test]
    fn only_what_is_certain_must_fit() {
        let guessed = on_host(Amount { least: 9, wanted: 50 });
        assert_eq!(verdict(&guessed, &[], &[]), Placement::Granted([(Pool::Host, 10)].into()));
        assert_eq!(verdict(&on_host(exactly(11)), &[], &[]), Placement::TooLarge(Pool::Host, 11));
    }

    #[test]
    fn a_model_takes_a_free_gpu_or_else_an_idle_one() {
        let need = MemoryNeed { host: exactly(0), gpus: [(0, exactly(6)), (1, exactly(6))].into(), count: 1 };
        let on = |pool| Reservation::from([(Pool::Host, 0), (pool, 6)]);
        assert_eq!(verdict(&need, &[(GPU_0, 6, Idle)], &[]), Placement::Granted(on(GPU_1)));
        assert_eq!(verdict(&need, &[(GPU_0, 6, Busy), (GPU_1, 9, Idle)], &[]), Placement::Wait(on(GPU_1), vec![1]));
        assert_eq!(verdict(&need, &[(GPU_0, 1, Starting), (GPU_1, 9, Busy)], &[]), Placement::Wait(on(GPU_0), vec![]));
    }
}
