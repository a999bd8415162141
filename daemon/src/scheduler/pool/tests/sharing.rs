//! Containers with a capacity above one.

use super::world::World;
use super::{RECYCLE, ms, secs, shape};
use crate::scheduler::pool::Shape;
use crate::scheduler::pool::machine::Condition;

fn shared(size: usize, capacity: u32) -> World {
    World::warm(Shape { capacity, ..shape(size, size, 1000) })
}

#[test]
fn a_burst_fills_a_container_before_it_starts_another() {
    let mut world = shared(1, 20);
    (0..19).for_each(|_| _ = world.request("a"));
    world.pass(secs(5));
    assert_eq!((world.leases.len(), world.containers.len()), (19, 1));
    (0..11).for_each(|_| _ = world.request("a"));
    world.pass(secs(5));
    assert_eq!((world.leases.len(), world.containers.len()), (30, 2));
}

#[test]
fn a_steady_stream_of_sessions_never_waits_for_a_start() {
    let mut world = shared(2, 100);
    for _ in 0..1000 {
        let ticket = world.request("a");
        world.pass(ms(10));
        assert!(world.leases.contains_key(&ticket), "request {ticket} waits");
    }
    assert!(world.containers.len() <= 12);
}

#[test]
fn containers_that_fill_side_by_side_get_a_successor_in_time() {
    let mut world = shared(2, 100);
    for _ in 0..300 {
        let pair = ["a"; 2].map(|owner| world.request(owner));
        world.pass(ms(20));
        assert!(pair.iter().all(|ticket| world.leases.contains_key(ticket)), "{pair:?} wait");
    }
    let containers: Vec<_> = world.containers.keys().copied().collect();
    world.pass(secs(300));
    assert!(world.containers.keys().eq(&containers), "an idle pool goes on changing");
}

#[test]
fn a_suspect_container_takes_nobody_new_and_goes_with_its_last_lease() {
    let mut world = shared(1, 5);
    let [neighbour, suspect] = ["a"; 2].map(|owner| world.request(owner));
    world.pass(RECYCLE * 3);
    world.give_back(suspect, Condition::Suspect);
    assert_eq!(world.run("a", secs(1)).0, 2);
    assert!(world.containers.contains_key(&1));
    world.release(neighbour);
    world.pass(secs(1));
    assert!(!world.containers.contains_key(&1));
}

#[test]
fn failing_to_make_a_spare_harms_no_neighbour() {
    let mut world = shared(1, 5);
    let neighbour = world.request("a");
    world.fail_order(1);
    assert_eq!(world.run("a", secs(1)).0, 2);
    assert!(world.containers.contains_key(&1));
    world.release(neighbour);
    world.pass(secs(1));
    assert!(!world.containers.contains_key(&1));
}

#[test]
fn a_preferred_container_is_waited_for_until_it_is_full_and_only_by_its_owner() {
    let mut world = shared(3, 5);
    let first = world.request("a");
    let home = world.leases[&first];
    let stranger = world.request_from("b", home);
    let branches = [(); 6].map(|()| world.request_from("a", home));
    world.pass(secs(1));
    let is_at_home = branches.map(|ticket| world.leases[&ticket] == home);
    assert_eq!(is_at_home, [true, true, true, true, false, false]);
    assert_ne!(world.leases[&stranger], home);
}
