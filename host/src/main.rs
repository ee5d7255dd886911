fn main() -> std::process::ExitCode {
    pritok::cli::main()
}
