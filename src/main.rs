//! The `kvferry` command.

fn main() -> std::process::ExitCode {
    kvferry::cli::run(std::env::args_os().skip(1)).into()
}
