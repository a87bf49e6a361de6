//! What the build makes of each nvcc.

#[path = "../../build/targets.rs"]
mod targets;

#[test]
fn an_nvcc_that_is_too_old_is_named_with_the_cure() {
    let options = |release: &str, asked| {
        let version =
            format!("nvcc: NVIDIA (R) Cuda compiler driver\nCuda compilation tools, release {release}, V{release}.1\n");
        targets::options(&version, "sm_75\nsm_80\nsm_86\nsm_90\n", asked)
    };
    for (release, asked, line) in [
        ("11.8", None, "nvcc is 11.8, and the kernels need 12.1"),
        ("12.0", Some("86"), "nvcc is 12.0, and the kernels need 12.1"),
        ("12.4", Some("86,120"), "nvcc 12.4 cannot compile for sm_120"),
        ("12.4", Some("75"), "REDLITE_CUDA_ARCHS must list numbers from 80 up"),
    ] {
        assert!(options(release, asked).is_err_and(|error| error.starts_with(line)), "{release} {asked:?}");
    }
    let both = ["-gencode=arch=compute_80,code=[sm_80,compute_80]", "-gencode=arch=compute_90,code=[sm_90,compute_90]"];
    assert_eq!(options("12.10", None).unwrap(), both);
    let hopper = |asked| targets::for_hopper(&options("12.10", asked).unwrap());
    assert_eq!([hopper(None), hopper(Some("86"))], [vec!["-gencode=arch=compute_90a,code=sm_90a"], vec![]]);
}
