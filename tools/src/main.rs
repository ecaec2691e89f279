fn main() -> std::process::ExitCode {
    hipc_cli::main()
}
