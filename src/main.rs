/// The C library's allocator took a sixth of the CPU time of a change.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    pod_status_syncer::main()
}
