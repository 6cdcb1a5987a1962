//! Streams and events.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::Pointer;
use crate::driver::{CAPTURE_MODE, Driver, Event, IN_CALLBACK, NOT_READY, Outcome, context_handle, lock};
use crate::order::Clock;
use crate::queue::Work;

const CALLBACK_DELAY: Duration = Duration::from_millis(2);
const NON_BLOCKING: u32 = 1;
const DISABLE_TIMING: u32 = 2;

fn create(driver: &mut Driver, result: Pointer<usize>, flags: u32) -> Outcome {
    require!(flags <= NON_BLOCKING, "{}: unknown flags {flags:#x}", driver.call);
    let stream = driver.new_stream(driver.current()?, flags != NON_BLOCKING);
    driver.count("live_streams", 1);
    result.set(stream)
}

pub fn synchronize(driver: &mut Driver, stream: usize) -> Outcome {
    let (key, device) = driver.stream(stream);
    driver.wait(device, &driver.end_of_stream(key))
}

/// A program can wait for a host function without calling the driver, so the function must run even if no call waits
/// for it.
fn run_soon(end: &Clock) {
    loop {
        std::thread::sleep(CALLBACK_DELAY);
        let driver = &mut *lock("a host function");
        if !driver.queue.is_stalled(&driver.machine.panel, end) {
            return driver.queue.run_until(&mut driver.machine, end);
        }
    }
}

driver_calls!(
    fn cuStreamCreate(driver: &mut Driver, result: Pointer<usize>, flags: u32) -> Outcome {
        create(driver, result, flags)
    }

    fn cuStreamCreateWithPriority(driver: &mut Driver, result: Pointer<usize>, flags: u32, _priority: i32) -> Outcome {
        create(driver, result, flags)
    }

    fn cuStreamDestroy_v2(driver: &mut Driver, stream: usize) -> Outcome {
        let (key, device) = driver.stream(stream);
        require!(key == stream, "cuStreamDestroy: a default stream cannot be destroyed");
        driver.streams.remove(&key);
        driver.count("live_streams", -1);
        driver.health(device)
    }

    fn cuStreamGetCtx(driver: &mut Driver, stream: usize, context: Pointer<usize>) -> Outcome {
        context.set(context_handle(driver.stream(stream).1))
    }

    fn cuStreamSynchronize(driver: &mut Driver, stream: usize) -> Outcome {
        synchronize(driver, stream)
    }

    fn cuStreamQuery(driver: &mut Driver, stream: usize) -> Outcome {
        let (key, device) = driver.stream(stream);
        let polls = driver.streams[&key].polls;
        let outcome = driver.poll(device, &driver.end_of_stream(key), polls);
        driver.stream_mut(key).polls = if outcome.is_ok() { 0 } else { polls + 1 };
        outcome
    }

    fn cuStreamWaitEvent(driver: &mut Driver, stream: usize, event: usize, flags: u32) -> Outcome {
        require!(flags == 0, "cuStreamWaitEvent: flags are for graph capture only");
        let (key, device) = driver.stream(stream);
        let end = driver.event(event).end.clone();
        driver.health(device)?;
        driver.stream_mut(key).end.join(&end);
        Ok(())
    }

    fn cuLaunchHostFunc(driver: &mut Driver, stream: usize, function: extern "C" fn(usize), data: usize) -> Outcome {
        let key = driver.own_stream(stream)?;
        let work: Work = Box::new(move |machine, _| {
            IN_CALLBACK.set(true);
            function(data);
            IN_CALLBACK.set(false);
            // It runs in stream order, so it may change pinned memory that later copies use.
            machine.memory.host_writes.push(0..u64::MAX);
        });
        driver.enqueue(key, "a host function", Vec::new(), Some(work));
        let end = driver.streams[&key].end.clone();
        std::thread::spawn(move || run_soon(&end));
        Ok(())
    }

    fn cuStreamIsCapturing(driver: &mut Driver, stream: usize, status: Pointer<i32>) -> Outcome {
        driver.stream(stream);
        status.set(0)
    }

    fn cuThreadExchangeStreamCaptureMode(_: &mut Driver, mode: Pointer<i32>) -> Outcome {
        require!((0..=2).contains(&mode.get()), "{} is not a capture mode", mode.get());
        mode.set(CAPTURE_MODE.replace(mode.get()))
    }

    fn cuEventCreate(driver: &mut Driver, result: Pointer<usize>, flags: u32) -> Outcome {
        require!(flags < 4, "cuEventCreate: flags {flags:#x} are not modelled");
        let device = driver.current()?;
        let handle = driver.new_handle();
        let timed = flags & DISABLE_TIMING == 0;
        driver.events.insert(handle, Event { device, timed, end: Clock::default(), polls: 0, time: None });
        driver.count("live_events", 1);
        result.set(handle)
    }

    fn cuEventDestroy_v2(driver: &mut Driver, event: usize) -> Outcome {
        let device = driver.event(event).device;
        driver.events.remove(&event);
        driver.count("live_events", -1);
        driver.health(device)
    }

    fn cuEventRecord(driver: &mut Driver, event: usize, stream: usize) -> Outcome {
        let (key, device) = driver.stream(stream);
        require!(
            driver.event(event).device == device,
            "cuEventRecord: the event and the stream are of different contexts"
        );
        driver.health(device)?;
        let time = Arc::new(OnceLock::new());
        driver.event(event).time = Some(time.clone());
        driver.enqueue(key, "an event", Vec::new(), Some(Box::new(move |_, _| _ = time.set(Instant::now()))));
        let end = driver.streams[&key].end.clone();
        let event = driver.event(event);
        (event.end, event.polls) = (end, 0);
        Ok(())
    }

    fn cuCtxRecordEvent(driver: &mut Driver, context: usize, event: usize) -> Outcome {
        require!(driver.setting("capture") == 0, "cuCtxRecordEvent breaks another thread's graph capture, in any mode");
        let device = driver.context(context);
        require!(driver.event(event).device == device, "cuCtxRecordEvent: the event is of another context");
        driver.health(device)?;
        let end = driver.queue.end_of_device(device);
        let event = driver.event(event);
        (event.end, event.polls, event.time) = (end, 0, None);
        Ok(())
    }

    fn cuEventQuery(driver: &mut Driver, event: usize) -> Outcome {
        let event = driver.event(event);
        let device = event.device;
        let end = event.end.clone();
        let polls = event.polls;
        event.polls += 1;
        driver.poll(device, &end, polls)
    }

    fn cuEventSynchronize(driver: &mut Driver, event: usize) -> Outcome {
        let event = driver.event(event);
        let device = event.device;
        let end = event.end.clone();
        driver.wait(device, &end)
    }

    fn cuEventElapsedTime(driver: &mut Driver, milliseconds: Pointer<f32>, start: usize, end: usize) -> Outcome {
        let mut time = |event| {
            let Event { device, timed: true, time: Some(time), .. } = driver.event(event) else {
                violation!("cuEventElapsedTime: an event is not timed, or was never recorded")
            };
            let device = *device;
            let time = time.get().copied();
            driver.health(device)?;
            time.ok_or(NOT_READY)
        };
        let start = time(start)?;
        let end = time(end)?;
        milliseconds.set(1000.0 * ((end - start).as_secs_f32() - (start - end).as_secs_f32()))
    }
);
