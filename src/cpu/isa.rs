//! Detects the CPU's vector instruction sets at run time, and dispatches on them.

use std::fmt;

/// An instruction set that this CPU has. Only detection can make one, so safe code may dispatch on it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Isa(Level);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Level {
    Scalar,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "aarch64")]
    Neon,
}

impl Isa {
    /// Lists every set that this CPU has, from scalar code to the widest vectors.
    pub fn available() -> impl Iterator<Item = Self> {
        #[cfg(target_arch = "x86_64")]
        let vector = {
            use std::is_x86_feature_detected as has;
            let avx2 = has!("avx2") && has!("bmi1") && has!("bmi2") && has!("lzcnt");
            let avx512 = has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl");
            [(Level::Avx2, avx2), (Level::Avx512, avx2 && avx512)]
        };
        #[cfg(target_arch = "aarch64")]
        let vector = [(Level::Neon, std::arch::is_aarch64_feature_detected!("neon"))];
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        let vector = [];
        [(Level::Scalar, true)].into_iter().chain(vector).filter_map(|(level, present)| present.then_some(Self(level)))
    }

    pub fn best() -> Self {
        Self::available().last().unwrap_or(Self(Level::Scalar))
    }

    /// Whether this set can shuffle the bytes of a vector, which our own LZ decoders need.
    pub(super) fn is_vector(self) -> bool {
        self.0 != Level::Scalar
    }

    /// Whether each core is likely to have a megabyte of L2 cache, as those of servers with AVX-512 do.
    pub(super) fn has_large_cache(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        return self.0 == Level::Avx512;
        #[cfg(not(target_arch = "x86_64"))]
        false
    }

    pub(super) fn level(self) -> Level {
        self.0
    }

    /// Runs `work` compiled for this set, so that its loops are vectorised. The closure must be marked
    /// `#[inline(always)]`.
    #[inline(always)]
    pub(super) fn vectorise<T>(self, work: impl FnOnce() -> T) -> T {
        #[cfg(target_arch = "x86_64")]
        {
            #[target_feature(enable = "avx2,bmi1,bmi2,lzcnt")]
            fn avx2<T>(work: impl FnOnce() -> T) -> T {
                work()
            }
            #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,bmi1,bmi2,lzcnt")]
            fn avx512<T>(work: impl FnOnce() -> T) -> T {
                work()
            }
            match self.0 {
                // SAFETY: an `Isa` shows that the CPU has its instructions.
                Level::Avx2 => return unsafe { avx2(work) },
                // SAFETY: as above.
                Level::Avx512 => return unsafe { avx512(work) },
                Level::Scalar => {}
            }
        }
        work()
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{:?}", self.0).to_lowercase())
    }
}
