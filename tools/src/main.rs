fn main() -> std::process::ExitCode {
    hipc_cli::main(std::env::args_os()).into()
}
