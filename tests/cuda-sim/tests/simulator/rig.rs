//! A thin host program over cudarc's declarations, with kernels compiled by the real NVRTC.

use std::ffi::{CStr, CString, c_char, c_void};
use std::path::PathBuf;
use std::process::Command;
use std::ptr::{null, null_mut};

use cuda_sim::control::{expect_violation, simulate};
pub use cudarc::driver::sys::{CUevent, CUfunction, CUstream};

/// Calls the driver, and gives its code.
macro_rules! code {
    ($name:ident($($argument:expr),*)) => {
        // SAFETY: pointers are to live host memory, and the simulator checks everything else.
        unsafe { cudarc::driver::sys::$name($($argument),*) as u32 }
    };
}

/// Calls the driver, which must succeed.
macro_rules! cu {
    ($($call:tt)*) => { assert_eq!(code!($($call)*), 0, "{}", stringify!($($call)*)) };
}

/// Calls the driver, and gives what it writes through its first argument.
macro_rules! made {
    ($name:ident($($argument:expr),*)) => {{
        let mut result = std::mem::MaybeUninit::uninit();
        cu!($name(result.as_mut_ptr() $(, $argument)*));
        // SAFETY: the call has succeeded.
        unsafe { result.assume_init() }
    }};
}

/// `program(true)` must end in a violation with `text`, and its twin `program(false)` must pass.
pub fn twins(text: &str, program: impl Fn(bool)) {
    let run = |wrong| {
        enter(0);
        program(wrong);
        cu!(cuCtxSynchronize());
    };
    expect_violation(&[], text, || run(true));
    simulate(&[], || run(false));
}

/// Runs a correct program on device 0.
pub fn passes(program: impl FnOnce()) {
    simulate(&[], || {
        enter(0);
        program();
    });
}

pub fn enter(device: i32) {
    cu!(cuInit(0));
    let context = made!(cuDevicePrimaryCtxRetain(device));
    cu!(cuCtxSetCurrent(context));
}

/// The folder that `scripts/nvidia-tools` fills.
pub fn tools() -> PathBuf {
    let output = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/nvidia-tools")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().into()
}

#[derive(Clone, Copy)]
pub enum Compiler {
    /// NVRTC 12.0 for compute capability 7.0, which builds the shipped PTX.
    Shipped,
    /// A later NVRTC for compute capability 8.0, which knows more instructions.
    Later,
}

/// Variables that every kernel can use.
const TABLES: &str = "
    __constant__ unsigned short squares[] = {0, 1, 4, 9};
    static const __device__ signed char steps[2][2] = {{-1, 2}, {-3, 4}};
    __device__ const signed char* step_rows[] = {steps[1], steps[0]};";

/// Compiles `body` as the kernel `test`. It sees `out`, `in` and its thread's index `t`.
pub fn compile(compiler: Compiler, body: &str) -> CString {
    let source = CString::new(format!(
        "typedef unsigned u32; typedef unsigned long long u64; {TABLES}
        extern \"C\" __global__ void test(u32* out, u32* in) {{ u32 t = threadIdx.x; {body} }}"
    ))
    .unwrap();
    let (package, version, target) = match compiler {
        Compiler::Shipped => ("nvrtc", "12.0", c"--gpu-architecture=compute_70"),
        Compiler::Later => ("cuda", "12.9", c"--gpu-architecture=compute_80"),
    };
    let folder = tools().join(package).join("nvidia/cuda_nvrtc/lib");
    let options = [target.as_ptr(), c"--fmad=false".as_ptr()];
    type Text = *const c_char;
    // SAFETY: the signatures are those of nvrtc.h, and each buffer has the size that NVRTC asks for.
    unsafe {
        let load = |name: &str| Box::leak(Box::new(libloading::Library::new(folder.join(name)).unwrap()));
        load(&format!("libnvrtc-builtins.so.{version}"));
        let nvrtc = load("libnvrtc.so.12");
        let create = nvrtc.get::<extern "C" fn(*mut usize, Text, Text, i32, usize, usize) -> i32>("nvrtcCreateProgram");
        let build = nvrtc.get::<extern "C" fn(usize, i32, *const Text) -> i32>("nvrtcCompileProgram");
        let mut program = 0;
        assert_eq!(create.unwrap()(&mut program, source.as_ptr(), null(), 0, 0, 0), 0);
        let fetch = |name: &str| {
            let mut size = 0;
            nvrtc.get::<extern "C" fn(usize, *mut usize) -> i32>(format!("{name}Size")).unwrap()(program, &mut size);
            let mut text = vec![0; size];
            nvrtc.get::<extern "C" fn(usize, *mut u8) -> i32>(name).unwrap()(program, text.as_mut_ptr());
            CString::from_vec_with_nul(text).unwrap()
        };
        assert_eq!(build.unwrap()(program, 2, options.as_ptr()), 0, "{:?}", fetch("nvrtcGetProgramLog"));
        fetch("nvrtcGetPTX")
    }
}

pub fn kernel(body: &str) -> CUfunction {
    load(&compile(Compiler::Shipped, body))
}

/// Loads a module, and gives its kernel `test`.
pub fn load(ptx: &CStr) -> CUfunction {
    let module = made!(cuModuleLoadData(ptx.as_ptr().cast()));
    made!(cuModuleGetFunction(module, c"test".as_ptr()))
}

pub fn launch(function: CUfunction, [blocks, threads]: [u32; 2], stream: CUstream, mut pointers: [u64; 2]) {
    let mut arguments = pointers.each_mut().map(|pointer| std::ptr::from_mut(pointer).cast::<c_void>());
    cu!(cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, stream, arguments.as_mut_ptr(), null_mut()));
}

/// Runs a kernel over `input`, and returns its `count` words of output.
pub fn run(body: &str, shape: [u32; 2], input: &[u32], count: usize) -> Vec<u32> {
    run_with(Compiler::Shipped, body, shape, input, count)
}

pub fn run_with(compiler: Compiler, body: &str, shape: [u32; 2], input: &[u32], count: usize) -> Vec<u32> {
    let output = allocate(4 * count);
    launch(load(&compile(compiler, body)), shape, null_mut(), [output, upload(input)]);
    download(output, count)
}

pub fn allocate(bytes: usize) -> u64 {
    made!(cuMemAlloc_v2(bytes))
}

pub fn upload<T: Copy>(values: &[T]) -> u64 {
    let address = allocate(size_of_val(values));
    cu!(cuMemcpyHtoD_v2(address, values.as_ptr().cast(), size_of_val(values)));
    cu!(cuStreamSynchronize(null_mut()));
    address
}

pub fn download<T: Copy + Default>(address: u64, count: usize) -> Vec<T> {
    let mut values = vec![T::default(); count];
    cu!(cuMemcpyDtoH_v2(values.as_mut_ptr().cast(), address, count * size_of::<T>()));
    values
}

pub fn pinned(bytes: usize) -> &'static mut [u8] {
    let address = made!(cuMemHostAlloc(bytes, 0));
    // SAFETY: the memory is this long, and is never freed.
    unsafe { std::slice::from_raw_parts_mut(address.cast(), bytes) }
}

/// A stream that is not ordered with the default one.
pub fn stream() -> CUstream {
    made!(cuStreamCreate(1))
}

pub fn record(stream: CUstream) -> CUevent {
    let event = made!(cuEventCreate(0));
    cu!(cuEventRecord(event, stream));
    event
}

/// Seeded words (xorshift).
pub fn noise(count: usize) -> Vec<u32> {
    let step = |state: &u64| {
        let state = state ^ state << 13;
        let state = state ^ state >> 7;
        Some(state ^ state << 17)
    };
    std::iter::successors(Some(0x2545_f491_4f6c_dd1d), step).map(|state| (state >> 32) as u32).take(count).collect()
}
