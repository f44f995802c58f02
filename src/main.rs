fn main() -> std::process::ExitCode {
    pod_status_syncer::main()
}
