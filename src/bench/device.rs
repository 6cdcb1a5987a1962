//! Measures the stages that need a GPU. Each runs on all of the run's devices at once, and its rate is their sum.

use std::{sync::Arc, time::Instant};

use super::{
    BlockSetting, Options,
    blocks::{self, Blocks},
    files::Files,
    measure::{PassResult, PassRunner, Trial, or_reason},
    pipeline,
    report::{Cache, Counted, Machine, Stage},
    survey::{Survey, required},
    workload::IN_FLIGHT,
};
use crate::{
    Decode, Device, Io, Tensor,
    cuda::{Context, CuFile, Driver, GuardedStream},
    error::{Result, bail, error},
    fetch::Gather,
    memory::{CudaBuffer, Side},
    plan::Planner,
    reader::engine::Engine,
    runtime::{JobHandle, blocking, machine},
};

/// The most bytes of one copy to a device. That is about the size of a wave, and enough to hide the cost of starting
/// it.
const COPY_BYTES: u64 = 128 << 20;

/// Starts the devices to feed, and returns them. An empty list of ordinals means all of them.
pub fn choose(engine: &Engine, ordinals: Option<&[u32]>) -> Result<Vec<Device>> {
    let start = |ordinal| engine.device(Some(Device::Cuda(ordinal)));
    match ordinals {
        // With several GPUs and no rank, "auto" is the CPU; but whoever measures this machine means a GPU.
        None if engine.settings.device == Device::Auto && Driver::get().is_ok_and(|driver| driver.devices() > 0) => {
            engine
                .device(None)
                .and_then(|auto| if auto == Device::Cpu { start(0) } else { Ok(auto) })
                .map(|one| vec![one])
        }
        None => Ok(vec![engine.device(None)?]),
        Some([]) => (0..Driver::get()?.devices().max(1)).map(start).collect(),
        Some(ordinals) => ordinals.iter().copied().map(start).collect(),
    }
}

/// Returns the contexts of the devices, or an error that says why they are not GPUs.
fn contexts(devices: &[Device]) -> Result<Vec<&'static Context>> {
    let context = |device: &Device| match *device {
        Device::Cuda(ordinal) => Context::get(ordinal),
        _ if Driver::get()?.devices() == 0 => bail!(Device, "no GPU is visible"),
        _ => bail!(Device, "the device is {device}; pass --device cuda:0"),
    };
    devices.iter().map(context).collect()
}

pub fn machine(devices: &[Device]) -> Machine {
    let processors = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let processor = processors.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    let name =
        |context: &Context| context.driver().properties(context.ordinal()).map(|gpu| gpu.name).unwrap_or_default();
    Machine {
        processor: processor.map(|(_, name)| name.trim().to_owned()),
        cores: machine::cores(),
        memory_bytes: machine::memory(),
        gpus: contexts(devices).unwrap_or_default().into_iter().map(name).collect(),
    }
}

pub fn trials<'a>(
    engine: &'a Engine,
    devices: &[Device],
    files: &Files,
    survey: Option<&'a Survey>,
    cache: Cache,
    setting: BlockSetting,
    options: &Options,
) -> Result<[Trial<'a>; 4]> {
    let contexts = contexts(devices);
    let gpus = || contexts.as_deref().map_err(Clone::clone);
    let trial = |stage, method: &str, counts, cache, work| {
        or_reason(work).map(|work| Trial { stage, method: method.into(), counts, cache, work })
    };
    let cufile = gpus().and_then(|gpus| {
        if engine.settings.io != Io::CuFile {
            CuFile::check_likely_direct().map_err(|cause| error!(Device, "{cause}; --io cufile tries it anyway"))?;
        }
        let context = gpus[0];
        engine.wait(async move { blocking(move || CuFile::get(context)).await? })
    });
    let path = match cufile.as_ref().map(|cufile| cufile.check_direct()) {
        Ok(Ok(())) => "cuFile, direct",
        Ok(Err(_)) => "cuFile, not proven direct",
        Err(_) => "cuFile",
    };
    let (workers, note) = blocks::threads(devices.len() * setting.queue_depth);
    let read = cufile.and_then(|cufile| read(engine, cufile, gpus()?, workers, files, setting.block_size, options));
    let upload = gpus().and_then(|gpus| upload(engine, gpus, options.size.min(COPY_BYTES) as usize));
    let decode = gpus().and_then(|_| decode(required(survey)?, devices));
    let assemble = gpus().and_then(|_| assemble(required(survey)?, devices));
    Ok([
        trial(Stage::StorageToDevice, &format!("{path}{note}"), Counted::Stored, Some(cache), read)?,
        trial(Stage::HostToDevice, "pinned memory", Counted::Uploaded, None, upload)?,
        trial(Stage::GpuDecode, "GPU", Counted::Decoded, Some(Cache::Warm), decode)?,
        trial(Stage::GpuAssembly, "GPU", Counted::Delivered, None, assemble)?,
    ])
}

/// Prepares to read blocks of the files into registered device memory, by `workers` threads that are spread over the
/// devices.
fn read<'a>(
    engine: &'a Engine,
    cufile: &'static CuFile,
    gpus: &[&'static Context],
    workers: usize,
    files: &Files,
    block_size: u64,
    options: &Options,
) -> Result<PassRunner<'a>> {
    let blocks = Blocks::open(engine, files, true, block_size, options, |file| cufile.register_file(gpus[0], file))?;
    let allocate = |&context| {
        let buffer = CudaBuffer::new(context, Side::Device, block_size as usize)?;
        buffer.register(cufile);
        Ok(Arc::new(buffer))
    };
    let workers = gpus.iter().cycle().take(workers).map(allocate).collect::<Result<Vec<_>>>()?;
    Ok(blocks.into_runner(engine, workers, |blocks, into, end| {
        // SAFETY: the buffer is this worker's, and no block is larger.
        blocks.on_thread(end, move |block| unsafe {
            block.file.read(into.context(), into.address(), 0, block.len, block.offset)
        })
    }))
}

fn upload<'a>(engine: &'a Engine, gpus: &[&'static Context], len: usize) -> Result<PassRunner<'a>> {
    let queue = |&context| {
        let from = CudaBuffer::new(context, Side::Pinned, len)?;
        let to = CudaBuffer::new(context, Side::Device, len)?;
        // SAFETY: the pinned buffer has this size, and nothing uses it yet.
        unsafe { from.start().write_bytes(1, len) };
        GuardedStream::new(context, (from, to))
    };
    let queues = gpus.iter().map(queue).collect::<Result<Vec<_>>>()?;
    Ok(Box::new(move |_| {
        for queue in &queues {
            let (from, to) = &**queue;
            // SAFETY: the queue keeps both buffers, and is their only user.
            unsafe { queue.stream().upload(to.address(), from.start(), len) }?;
        }
        queues.iter().try_for_each(|queue| queue.wait(engine.settings.timeout))?;
        Ok(PassResult::of((len * queues.len()) as u64))
    }))
}

/// Prepares the GPU's decoding stage. It reads one batch at a time to each device, and takes the decoders' time from
/// the device's own clock.
fn decode<'a>(survey: &'a Survey, devices: &[Device]) -> Result<PassRunner<'a>> {
    if !survey.replay.decodes() {
        bail!(Unsupported, "no chunk needs decoding");
    }
    let mut read = pipeline::work(survey, devices, Some(Decode::Gpu), 1, Cache::Warm)?;
    let count = devices.len();
    Ok(Box::new(move |deadline| {
        let PassResult { stats: Some([before, after]), latencies, .. } = read(deadline)? else {
            bail!(Internal, "the pipeline gave no counts");
        };
        if after.chunks_gpu == before.chunks_gpu || after.gpu_decode_seconds == before.gpu_decode_seconds {
            return Err(error!(Unsupported, "no decoder ran on the GPU ({})", after.gpu_route.unwrap_or_default()));
        }
        let seconds = (after.gpu_decode_seconds - before.gpu_decode_seconds) / count.min(latencies.len()) as f64;
        Ok(PassResult { seconds: Some(seconds), ..PassResult::of(after.bytes_decoded - before.bytes_decoded) })
    }))
}

/// Prepares the GPU's assembly stage. It makes each batch from one decoded chunk that is already on the device and
/// stands in for all chunks.
fn assemble<'a>(survey: &'a Survey, devices: &[Device]) -> Result<PassRunner<'a>> {
    let workload = &survey.workload;
    let array = &survey.workload.array;
    let engine = &array.engine;
    let dtype = array.layout().element.dtype;
    let layouts = array.joined.parts.iter().map(|part| &part.source.layout);
    if layouts.clone().any(|layout| layout.element.dtype != dtype) {
        bail!(Unsupported, "the stores hold different types");
    }
    let bytes = layouts.map(|layout| layout.chunk_bytes).max().unwrap_or(0);
    let chunk = |&device| {
        let chunk = engine.allocate(device, vec![(bytes / dtype.size()) as u64], dtype)?;
        chunk.upload(&vec![0; bytes], engine.settings.timeout).map(|()| chunk)
    };
    let chunks = devices.iter().map(chunk).collect::<Result<Vec<Tensor>>>()?;
    Ok(Box::new(move |deadline: Instant| {
        let start = |batch| {
            let (mut request, shape) = workload.request(batch)?;
            let input = chunks[batch % chunks.len()].clone();
            let layouts = request.sources.iter().map(|source| source.layout.clone()).collect();
            let placements = Planner::new(layouts, std::mem::take(&mut request.reads)).flat_map(|plan| plan.placements);
            request.outputs.push(engine.allocate(input.device(), shape, workload.dtype)?);
            request.gathers.push(Gather { input, placements: placements.collect(), counters: Default::default() });
            // SAFETY: the placements are those of dense reads into a new tensor, and nothing writes to the input.
            Ok(unsafe { engine.start(request, false) })
        };
        let finish = |started: JobHandle<_>| started.wait().map(drop);
        let batches = survey.each_batch(IN_FLIGHT * chunks.len(), deadline, start, finish)?.len();
        Ok(PassResult::of(batches as u64 * workload.batch_bytes()))
    }))
}
