fn main() -> std::process::ExitCode {
    hipc::cli::main()
}
