//! Allocating, freeing and asking about memory.

use super::Pointer;
use crate::driver::{Driver, INVALID_VALUE, NOT_FOUND, OUT_OF_MEMORY, Outcome, context_handle, free};
use crate::memory::{Allocation, Kind};

const ALREADY_REGISTERED: i32 = 712;

fn room_on_device(driver: &Driver, device: usize) -> u64 {
    let own =
        driver.machine.memory.all().filter(|allocation| allocation.kind == Kind::Device && allocation.device == device);
    (driver.setting("memory") as u64).saturating_sub(own.map(Allocation::size).sum())
}

/// Counts an allocation if there is room for it, and gives the current device.
fn admit(driver: &mut Driver, kind: Kind, size: u64) -> Outcome<usize> {
    require!(size > 0, "{}: the size is zero", driver.call);
    let device = driver.current()?;
    let (name, room) = match kind {
        Kind::Device => ("device", room_on_device(driver, device)),
        _ => (
            "pinned",
            (driver.setting("pinned_memory") - driver.machine.panel.counter("live_pinned_bytes")).max(0) as u64,
        ),
    };
    if size > room {
        return Err(OUT_OF_MEMORY);
    }
    driver.machine.panel.count_memory(name, size as i64);
    Ok(device)
}

fn allocate(driver: &mut Driver, kind: Kind, result: Pointer<u64>, size: u64) -> Outcome {
    driver.forbid_during_capture();
    let device = admit(driver, kind, size)?;
    result.set(driver.machine.memory.allocate(kind, device, size))
}

fn allocation_at(driver: &Driver, kind: Kind, start: u64) -> &Allocation {
    let found = driver.machine.memory.find(start).filter(|found| found.range.start == start && found.kind == kind);
    found.unwrap_or_else(|| violation!("{}: {start:#x} is not the start of a live allocation of its kind", driver.call))
}

/// Freeing waits for the context that allocated the memory. If that context is poisoned, it reports the error but still
/// frees the memory.
fn release(driver: &mut Driver, kind: Kind, start: u64) -> Outcome {
    driver.current_device();
    require!(!super::cufile::is_registered(start), "{}: the buffer is still registered with cuFile", driver.call);
    let outcome = driver.synchronize(allocation_at(driver, kind, start).device);
    free(&mut driver.machine, start);
    outcome
}

/// Writes a `CUpointer_attribute`, which for memory that CUDA does not know is a null value.
fn pointer_attribute(allocation: Option<&Allocation>, attribute: i32, address: u64, result: Pointer<u64>) -> Outcome {
    let value = |value: fn(&Allocation) -> u64| allocation.map_or(0, value);
    let int = result.cast::<i32>();
    match attribute {
        1 => result.set(value(|found| context_handle(found.device) as u64)),
        2 => int.set(value(|found| if found.is_host() { 1 } else { 2 }) as i32),
        3 => result.set(allocation.map_or(0, |_| address)),
        4 => result.set(if allocation.is_none_or(Allocation::is_host) { address } else { 0 }),
        // This attribute says whether the memory is managed.
        8 => int.set(0),
        9 => int.set(allocation.map_or(-2, |found| found.device as i32)),
        // These attributes are the buffer's id and its start.
        7 | 11 => result.set(value(|found| found.range.start)),
        12 => result.set(value(Allocation::size)),
        _ => violation!("pointer attribute {attribute} is not modelled"),
    }
}

driver_calls!(
    fn cuMemAlloc_v2(driver: &mut Driver, result: Pointer<u64>, size: u64) -> Outcome {
        allocate(driver, Kind::Device, result, size)
    }

    fn cuMemAllocHost_v2(driver: &mut Driver, result: Pointer<u64>, size: u64) -> Outcome {
        allocate(driver, Kind::Pinned, result, size)
    }

    fn cuMemHostAlloc(driver: &mut Driver, result: Pointer<u64>, size: u64, flags: u32) -> Outcome {
        require!(flags < 8, "cuMemHostAlloc: unknown flags {flags:#x}");
        allocate(driver, Kind::Pinned, result, size)
    }

    fn cuMemHostRegister_v2(driver: &mut Driver, start: u64, size: u64, flags: u32) -> Outcome {
        require!(flags < 4, "cuMemHostRegister: flags {flags:#x} are not modelled");
        driver.forbid_during_capture();
        if driver.machine.memory.all().any(|other| other.range.start < start + size && start < other.range.end) {
            return Err(ALREADY_REGISTERED);
        }
        let device = admit(driver, Kind::Registered, size)?;
        driver.machine.memory.insert(Kind::Registered, device, start..start + size, start);
        Ok(())
    }

    fn cuMemFree_v2(driver: &mut Driver, start: u64) -> Outcome {
        release(driver, Kind::Device, start)
    }

    fn cuMemFreeHost(driver: &mut Driver, start: u64) -> Outcome {
        release(driver, Kind::Pinned, start)
    }

    fn cuMemHostUnregister(driver: &mut Driver, start: u64) -> Outcome {
        release(driver, Kind::Registered, start)
    }

    fn cuMemAllocAsync(driver: &mut Driver, result: Pointer<u64>, size: u64, stream: usize) -> Outcome {
        let key = driver.own_stream(stream)?;
        let device = admit(driver, Kind::Device, size)?;
        let start = driver.machine.memory.allocate(Kind::Device, device, size);
        let number = driver.enqueue(
            key,
            "cuMemAllocAsync",
            Vec::new(),
            Some(Box::new(move |machine, actor| {
                if let Some(allocation) = machine.memory.find_mut(start) {
                    allocation.known_from = actor.stamp.known_from;
                }
            })),
        );
        let allocation = driver.machine.memory.find_mut(start).expect("it was just made");
        (allocation.made_by, allocation.known_from) = (Some((key, number)), u64::MAX);
        result.set(start)
    }

    fn cuMemFreeAsync(driver: &mut Driver, start: u64, stream: usize) -> Outcome {
        let key = driver.own_stream(stream)?;
        let size = allocation_at(driver, Kind::Device, start).size();
        driver.enqueue(
            key,
            "cuMemFreeAsync",
            Vec::new(),
            Some(Box::new(move |machine, actor| {
                machine.memory.write(actor, start, size);
                free(machine, start);
            })),
        );
        Ok(())
    }

    fn cuMemGetInfo_v2(driver: &mut Driver, unused: Pointer<u64>, total: Pointer<u64>) -> Outcome {
        unused.set(room_on_device(driver, driver.current()?))?;
        total.set(driver.setting("memory") as u64)
    }

    fn cuMemGetAddressRange_v2(driver: &mut Driver, start: Pointer<u64>, size: Pointer<u64>, address: u64) -> Outcome {
        driver.current()?;
        let allocation = driver.machine.memory.find(address).ok_or(NOT_FOUND)?;
        start.set_if_wanted(allocation.range.start)?;
        size.set_if_wanted(allocation.size())
    }

    fn cuMemHostGetDevicePointer_v2(driver: &mut Driver, result: Pointer<u64>, address: u64, flags: u32) -> Outcome {
        require!(flags == 0, "cuMemHostGetDevicePointer: the flags must be 0");
        driver.current()?;
        driver.machine.memory.find(address).filter(|found| found.is_host()).ok_or(INVALID_VALUE)?;
        result.set(address)
    }

    fn cuPointerGetAttribute(driver: &mut Driver, result: Pointer<u64>, attribute: i32, address: u64) -> Outcome {
        pointer_attribute(Some(driver.machine.memory.find(address).ok_or(INVALID_VALUE)?), attribute, address, result)
    }

    fn cuPointerGetAttributes(
        driver: &mut Driver,
        count: u32,
        attributes: Pointer<i32>,
        results: Pointer<Pointer<u64>>,
        address: u64,
    ) -> Outcome {
        let allocation = driver.machine.memory.find(address);
        (0..count as usize).try_for_each(|index| {
            pointer_attribute(allocation, attributes.at(index).get(), address, results.at(index).get())
        })
    }
);
