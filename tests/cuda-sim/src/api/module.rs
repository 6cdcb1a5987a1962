//! Loading PTX, and launching its kernels.

use std::ffi::c_char;
use std::sync::Arc;

use super::Pointer;
use crate::driver::{Driver, Function, Module, NOT_FOUND, Outcome, free};
use crate::memory::Kind;
use crate::panel::KERNEL_COUNTERS;
use crate::ptx::{self, Launch};
use crate::queue::Work;

pub const MAX_SHARED: u64 = 48 << 10;
/// The least that any supported device offers (compute capability 8.6).
pub const MAX_SHARED_OPT_IN: u64 = 99 << 10;
const MAX_THREADS: u32 = 1024;
const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];
const MAX_PARAMETER_BYTES: usize = 4096;

const INVALID_PTX: i32 = 218;
const UNSUPPORTED_PTX_VERSION: i32 = 222;
const MAX_DYNAMIC_SHARED_ATTRIBUTE: i32 = 8;

/// The newest PTX version that a driver accepts, written as 88 for 8.8. CUDA 12.6 brought no new version.
fn newest_ptx(driver_version: i64) -> i64 {
    let major = driver_version / 1000;
    let minor = driver_version % 1000 / 10;
    (major - 4) * 10 + minor - i64::from(major == 12 && minor >= 6)
}

fn load(driver: &mut Driver, result: Pointer<usize>, image: Pointer<c_char>) -> Outcome {
    let device = driver.current()?;
    let source = image.text();
    let Some((version, target)) = ptx::header(&source) else { violation!("{}: the image is not PTX", driver.call) };
    if version > newest_ptx(driver.setting("driver_version")) {
        return Err(UNSUPPORTED_PTX_VERSION);
    }
    if target > driver.setting("compute_capability") {
        return Err(INVALID_PTX);
    }
    driver.may_synchronize(device);
    let module = driver.new_handle();
    let mut variables = Vec::new();
    let kernels = ptx::parse(&source, |contents| {
        let address = driver.machine.memory.allocate(Kind::Variable, device, contents.len() as u64);
        driver.machine.memory.preset(address, contents);
        variables.push(address);
        address
    });
    for kernel in kernels {
        require!(kernel.shared_bytes() <= MAX_SHARED, "{} declares too much shared memory", kernel.name);
        KERNEL_COUNTERS.iter().for_each(|counter| driver.count(&format!("{counter}.{}", kernel.name), 0));
        let handle = driver.new_handle();
        let dynamic_shared_limit = MAX_SHARED - kernel.shared_bytes();
        driver.functions.insert(handle, Function { device, module, kernel: Arc::new(kernel), dynamic_shared_limit });
    }
    driver.modules.insert(module, Module { device, variables });
    driver.count("live_modules", 1);
    result.set(module)
}

fn function(driver: &mut Driver, handle: usize) -> &mut Function {
    driver
        .functions
        .get_mut(&handle)
        .unwrap_or_else(|| violation!("{}: {handle:#x} is not a live function", driver.call))
}

fn prepare(
    function: &Function,
    grid: [u32; 3],
    block: [u32; 3],
    dynamic_shared: u64,
    arguments: Pointer<Pointer<u8>>,
) -> Launch {
    let kernel = function.kernel.clone();
    let name = &function.kernel.name;
    let fits =
        |shape: [u32; 3], limits: [u32; 3]| shape.iter().zip(limits).all(|(size, limit)| (1..=limit).contains(size));
    require!(fits(grid, MAX_GRID), "{name}: a bad launch shape: the grid is {grid:?}");
    require!(
        fits(block, MAX_BLOCK)
            && block.iter().product::<u32>() <= kernel.thread_limit.unwrap_or(MAX_THREADS)
            && kernel.required_block.is_none_or(|required| required == block),
        "{name}: a bad launch shape: the block is {block:?}"
    );
    require!(
        dynamic_shared <= function.dynamic_shared_limit,
        "{name}: {dynamic_shared} bytes is too much shared memory"
    );
    let mut parameters = vec![0; kernel.parameters.last().map_or(0, |last| last.end)];
    require!(parameters.len() <= MAX_PARAMETER_BYTES, "{name}: the parameters are too large");
    for (index, range) in kernel.parameters.iter().enumerate() {
        parameters[range.clone()].copy_from_slice(arguments.at(index).get().slice(range.len()));
    }
    Launch { kernel, grid, block, dynamic_shared, parameters }
}

driver_calls!(
    fn cuModuleLoadData(driver: &mut Driver, result: Pointer<usize>, image: Pointer<c_char>) -> Outcome {
        load(driver, result, image)
    }

    fn cuModuleLoadDataEx(
        driver: &mut Driver,
        result: Pointer<usize>,
        image: Pointer<c_char>,
        _count: u32,
        _options: usize,
        _values: usize,
    ) -> Outcome {
        load(driver, result, image)
    }

    fn cuModuleUnload(driver: &mut Driver, handle: usize) -> Outcome {
        let module = driver.modules.remove(&handle).filter(|module| module.device == driver.current_device());
        let module =
            module.unwrap_or_else(|| violation!("cuModuleUnload: {handle:#x} is no module of the current context"));
        let outcome = driver.synchronize(module.device);
        module.variables.into_iter().for_each(|start| free(&mut driver.machine, start));
        driver.functions.retain(|_, function| function.module != handle);
        driver.count("live_modules", -1);
        outcome
    }

    fn cuModuleGetFunction(
        driver: &mut Driver,
        result: Pointer<usize>,
        module: usize,
        name: Pointer<c_char>,
    ) -> Outcome {
        require!(driver.modules.contains_key(&module), "cuModuleGetFunction: {module:#x} is not a live module");
        let name = name.text();
        let found =
            driver.functions.iter().find(|(_, function)| function.module == module && function.kernel.name == name);
        result.set(*found.ok_or(NOT_FOUND)?.0)
    }

    fn cuFuncGetAttribute(driver: &mut Driver, result: Pointer<i32>, attribute: i32, handle: usize) -> Outcome {
        let function = function(driver, handle);
        result.set(match attribute {
            0 => function.kernel.thread_limit.unwrap_or(MAX_THREADS) as i32,
            1 => function.kernel.shared_bytes() as i32,
            3 => function.kernel.local_bytes as i32,
            MAX_DYNAMIC_SHARED_ATTRIBUTE => function.dynamic_shared_limit as i32,
            _ => violation!("function attribute {attribute} is not modelled"),
        })
    }

    fn cuFuncSetAttribute(driver: &mut Driver, handle: usize, attribute: i32, value: i32) -> Outcome {
        require!(attribute == MAX_DYNAMIC_SHARED_ATTRIBUTE, "function attribute {attribute} is not modelled");
        let function = function(driver, handle);
        require!(
            value as u64 <= MAX_SHARED_OPT_IN - function.kernel.shared_bytes(),
            "{value} bytes is too much shared memory"
        );
        function.dynamic_shared_limit = value as u64;
        Ok(())
    }

    fn cuLaunchKernel(
        driver: &mut Driver,
        handle: usize,
        grid_x: u32,
        grid_y: u32,
        grid_z: u32,
        block_x: u32,
        block_y: u32,
        block_z: u32,
        shared: u32,
        stream: usize,
        arguments: Pointer<Pointer<u8>>,
        extra: usize,
    ) -> Outcome {
        require!(extra == 0, "cuLaunchKernel: `extra` is not modelled");
        let key = driver.own_stream(stream)?;
        let device = driver.current()?;
        let function = function(driver, handle);
        require!(function.device == device, "cuLaunchKernel: the function belongs to another context");
        let launch = prepare(function, [grid_x, grid_y, grid_z], [block_x, block_y, block_z], shared.into(), arguments);
        let name = format!("kernel {}", launch.kernel.name);
        let work: Work = Box::new(move |machine, actor| {
            let panel = &mut machine.panel;
            match panel.fault("kernel").or_else(|| panel.fault(&format!("kernel.{}", launch.kernel.name))) {
                Some(code) => _ = machine.sticky.insert(actor.device, code),
                None => launch.run(&mut machine.memory, panel, actor),
            }
        });
        driver.enqueue(key, &name, Vec::new(), Some(work));
        Ok(())
    }
);
