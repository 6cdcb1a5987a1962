//! Copies and fills, which wait for as little as CUDA's "API synchronization behavior" promises.

use super::{Pointer, stream};
use crate::driver::{Driver, Outcome};
use crate::memory::{Allocation, GARBAGE};
use crate::queue::Work;

/// The default stream, which the calls without a stream use.
const LEGACY: usize = 0;
/// A large copy goes through a buffer of this size, which stays in cache.
const PIECE: u64 = 64 << 10;

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Place {
    Device,
    Pinned,
    Pageable,
}

pub fn place(driver: &Driver, address: u64, size: u64) -> Place {
    let memory = &driver.machine.memory;
    match memory.holder(address, size).map(Allocation::is_host) {
        Ok(true) => Place::Pinned,
        Ok(false) => Place::Device,
        Err(_) if address != 0 && memory.find(address).is_none() && !memory.is_device_address(address) => {
            Place::Pageable
        }
        Err(problem) => violation!("{}: {size} bytes at {address:#x} are {problem}", driver.call),
    }
}

/// Copies on a stream, or without one as the blocking calls do. `directions` says whether the target and the source
/// must be on the device, if the call's name does.
fn copy(
    driver: &mut Driver,
    [to, from]: [u64; 2],
    size: u64,
    directions: Option<[bool; 2]>,
    stream: Option<usize>,
) -> Outcome {
    let key = driver.own_stream(stream.unwrap_or(LEGACY))?;
    if size == 0 {
        return Ok(());
    }
    let name = driver.call;
    let places = [to, from].map(|address| place(driver, address, size));
    let on_device = places.map(|place| place == Place::Device);
    require!(
        directions.is_none_or(|wanted| wanted == on_device),
        "{name}: it copies to {:?} from {:?} memory",
        places[0],
        places[1]
    );
    require!(to.abs_diff(from) >= size, "{name}: the source and the target overlap");
    let [target, source] = places;
    driver.count("bytes_to_device", if on_device == [true, false] { size as i64 } else { 0 });
    driver.count("bytes_to_host", if on_device == [false, true] { size as i64 } else { 0 });
    driver.count("pageable_copies", places.contains(&Place::Pageable).into());

    // From pageable memory, a call returns once the bytes are staged, which may be before they reach the device.
    let host = move |address: u64| Pointer(address as *mut u8).slice(size as usize);
    if source == Place::Pageable && stream.is_none() {
        stream::synchronize(driver, LEGACY)?;
    }
    let staged = (source == Place::Pageable).then(|| host(from).to_vec());
    let work: Work = Box::new(move |machine, actor| {
        for start in (0..size).step_by(PIECE as usize) {
            let length = PIECE.min(size - start);
            let piece = start as usize..(start + length) as usize;
            let bytes = match &staged {
                Some(staged) => staged[piece.clone()].to_vec(),
                None => machine.memory.read(actor, from + start, length).to_vec(),
            };
            match target {
                Place::Pageable => host(to)[piece].copy_from_slice(&bytes),
                _ => machine.memory.write(actor, to + start, length).copy_from_slice(&bytes),
            }
        }
    });

    if target == Place::Pinned && !driver.queue.is_guarded(&(to..to + size)) {
        host(to).fill(GARBAGE);
    }
    let pinned = [to, from].into_iter().zip(places).filter(|&(_, place)| place == Place::Pinned);
    driver.enqueue(key, name, pinned.map(|(address, _)| address..address + size).collect(), Some(work));

    let blocks = target == Place::Pageable || stream.is_none() && places.contains(&Place::Pinned);
    if blocks { stream::synchronize(driver, stream.unwrap_or(LEGACY)) } else { Ok(()) }
}

/// A fill of device memory never makes the host wait, even in the calls without a stream.
fn fill<const N: usize>(driver: &mut Driver, address: u64, element: [u8; N], count: u64, stream: usize) -> Outcome {
    let key = driver.own_stream(stream)?;
    let name = driver.call;
    let size = count * N as u64;
    require!(address.is_multiple_of(N as u64), "{name}: {address:#x} is misaligned");
    require!(size == 0 || place(driver, address, size) != Place::Pageable, "{name}: the memory is pageable");
    let work: Work =
        Box::new(move |machine, actor| machine.memory.write(actor, address, size).as_chunks_mut().0.fill(element));
    driver.enqueue(key, name, Vec::new(), Some(work));
    Ok(())
}

const TO_DEVICE: Option<[bool; 2]> = Some([true, false]);
const TO_HOST: Option<[bool; 2]> = Some([false, true]);
const ON_DEVICE: Option<[bool; 2]> = Some([true, true]);

driver_calls!(
    fn cuMemcpy(driver: &mut Driver, to: u64, from: u64, size: u64) -> Outcome {
        copy(driver, [to, from], size, None, None)
    }

    fn cuMemcpyAsync(driver: &mut Driver, to: u64, from: u64, size: u64, stream: usize) -> Outcome {
        copy(driver, [to, from], size, None, Some(stream))
    }

    fn cuMemcpyHtoD_v2(driver: &mut Driver, to: u64, from: u64, size: u64) -> Outcome {
        copy(driver, [to, from], size, TO_DEVICE, None)
    }

    fn cuMemcpyHtoDAsync_v2(driver: &mut Driver, to: u64, from: u64, size: u64, stream: usize) -> Outcome {
        copy(driver, [to, from], size, TO_DEVICE, Some(stream))
    }

    fn cuMemcpyDtoH_v2(driver: &mut Driver, to: u64, from: u64, size: u64) -> Outcome {
        copy(driver, [to, from], size, TO_HOST, None)
    }

    fn cuMemcpyDtoHAsync_v2(driver: &mut Driver, to: u64, from: u64, size: u64, stream: usize) -> Outcome {
        copy(driver, [to, from], size, TO_HOST, Some(stream))
    }

    fn cuMemcpyDtoD_v2(driver: &mut Driver, to: u64, from: u64, size: u64) -> Outcome {
        copy(driver, [to, from], size, ON_DEVICE, None)
    }

    fn cuMemcpyDtoDAsync_v2(driver: &mut Driver, to: u64, from: u64, size: u64, stream: usize) -> Outcome {
        copy(driver, [to, from], size, ON_DEVICE, Some(stream))
    }

    fn cuMemcpyBatchAsync(_: &mut Driver) -> Outcome {
        // This exists because kvikIO does not start without the symbol.
        violation!("cuMemcpyBatchAsync is not modelled")
    }

    fn cuMemsetD8_v2(driver: &mut Driver, address: u64, value: u8, count: u64) -> Outcome {
        fill(driver, address, value.to_le_bytes(), count, LEGACY)
    }

    fn cuMemsetD8Async(driver: &mut Driver, address: u64, value: u8, count: u64, stream: usize) -> Outcome {
        fill(driver, address, value.to_le_bytes(), count, stream)
    }

    fn cuMemsetD32_v2(driver: &mut Driver, address: u64, value: u32, count: u64) -> Outcome {
        fill(driver, address, value.to_le_bytes(), count, LEGACY)
    }

    fn cuMemsetD32Async(driver: &mut Driver, address: u64, value: u32, count: u64, stream: usize) -> Outcome {
        fill(driver, address, value.to_le_bytes(), count, stream)
    }
);
