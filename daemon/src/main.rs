use std::process::ExitCode;

fn main() -> ExitCode {
    emberd::cli::main()
}
