//! Chooses the GPUs to compile for, and refuses a compiler that is too old for them.

/// Code for sm_80 also runs on sm_86 and sm_89. Any later GPU that is not listed compiles the PTX.
const ARCHS: [u32; 3] = [80, 90, 120];
/// The first with saturating conversions to F16.
const OLDEST_NVCC: (u32, u32) = (12, 1);

/// The options that choose machine code, given what nvcc prints for `--version` and `--list-gpu-code`, and
/// `REDLITE_CUDA_ARCHS`. Only dependent launch and bulk copies need more than compute_80.
pub fn options(version: &str, known: &str, asked: Option<&str>) -> Result<Vec<String>, String> {
    let (major, minor) = release(version).ok_or("nvcc --version names no release; set NVCC to NVIDIA's compiler")?;
    if (major, minor) < OLDEST_NVCC {
        return Err(format!("nvcc is {major}.{minor}, and the kernels need 12.1; set NVCC to a newer one"));
    }
    let knows = |arch: &u32| known.lines().any(|line| line.trim() == format!("sm_{arch}"));
    let archs: Vec<u32> = match asked {
        Some(list) => {
            let archs = list.split(',').map(|arch| arch.trim().parse().ok().filter(|&arch| arch >= 80));
            archs
                .collect::<Option<_>>()
                .ok_or("REDLITE_CUDA_ARCHS must list numbers from 80 up, such as 86 or 80,90")?
        }
        None => ARCHS.into_iter().filter(knows).collect(),
    };
    if let Some(arch) = archs.iter().find(|arch| !knows(arch)) {
        return Err(format!(
            "nvcc {major}.{minor} cannot compile for sm_{arch}; set NVCC to a newer one, or unset REDLITE_CUDA_ARCHS"
        ));
    }
    let generation = |level: u32| {
        let codes = archs.iter().filter(|&&arch| arch.min(90) / 10 * 10 == level).map(|arch| format!("sm_{arch},"));
        let codes: String = codes.collect();
        (!codes.is_empty()).then(|| format!("-gencode=arch=compute_{level},code=[{codes}compute_{level}]"))
    };
    Ok([80, 90].into_iter().filter_map(generation).collect())
}

/// The options for kernels that only compute capability 9.0 can run. There are none unless the others are for it too.
pub fn for_hopper(options: &[String]) -> Vec<String> {
    let wanted = options.iter().filter(|option| option.contains("sm_90,"));
    wanted.map(|_| "-gencode=arch=compute_90a,code=sm_90a".to_owned()).collect()
}

/// From a line such as `Cuda compilation tools, release 12.9, V12.9.86`.
fn release(version: &str) -> Option<(u32, u32)> {
    let (major, minor) = version.split_once("release ")?.1.split(',').next()?.split_once('.')?;
    Some((major.parse().ok()?, minor.trim().parse().ok()?))
}
