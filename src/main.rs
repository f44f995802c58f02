/// A change makes hundreds of small allocations, which are costly with the C library's allocator.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    pod_status_syncer::main()
}
