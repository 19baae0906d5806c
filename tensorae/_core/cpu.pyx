"""What this processor and this build can do. Compiled for the baseline instruction set."""

cdef extern from *:
    """
    #ifdef _OPENMP
    #include <omp.h>
    #define HAS_OPENMP 1
    #else
    #define HAS_OPENMP 0
    #define omp_get_max_threads() 1
    #define omp_get_num_procs() 1
    #endif

    /* The builtin also checks that the operating system saves the registers. */
    #ifdef __x86_64__
    #define SUPPORTS(name) (__builtin_cpu_supports(name) != 0)
    #else
    #define SUPPORTS(name) 0
    #endif
    #define RUNS_AVX2 (SUPPORTS("avx2") && SUPPORTS("fma"))
    #define RUNS_AVX512 (RUNS_AVX2 && SUPPORTS("avx512f") && SUPPORTS("avx512bw") \\
                         && SUPPORTS("avx512dq") && SUPPORTS("avx512vl"))
    #define RUNS_AVX512VNNI (RUNS_AVX512 && SUPPORTS("avx512vnni"))
    #define RUNS_AVX512BF16 (RUNS_AVX512VNNI && SUPPORTS("avx512bf16"))
    """
    const bint HAS_OPENMP, RUNS_AVX2, RUNS_AVX512, RUNS_AVX512VNNI, RUNS_AVX512BF16
    int omp_get_max_threads()
    int omp_get_num_procs()


def openmp_thread_limit():
    """What OMP_NUM_THREADS and threadpoolctl allow."""
    return omp_get_max_threads()


def count_cpus():
    """Those in the calling thread's affinity, or, if OpenMP has pinned it, in the one it had."""
    return omp_get_num_procs()


def has_openmp():
    return HAS_OPENMP


def supported_variants():
    """The kernel variants that this processor runs, slowest first."""
    runs = {"wide": True, "portable": True, "avx2": RUNS_AVX2, "avx512": RUNS_AVX512,
            "avx512vnni": RUNS_AVX512VNNI, "avx512bf16": RUNS_AVX512BF16}
    return [name for name in runs if runs[name]]
