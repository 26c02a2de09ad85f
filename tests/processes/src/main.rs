//! The soak, the load figures, and the host process that they and the fault tests start.

use std::process::ExitCode;

use kvferry_processes::{figures, host, soak, store};

const USAGE: &str = "usage: kvferry-processes soak [HANDOFFS] | figures";
const SOAK_HANDOFFS: u64 = 100_000;

fn main() -> ExitCode {
    let program = std::env::current_exe().expect("this program has a path");
    let args: Vec<_> = std::env::args().skip(1).collect();
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["host", spec] => host::run(&serde_json::from_str(spec).expect("a host's spec")),
        ["store", spec] => store::run(serde_json::from_str(spec).expect("a store's spec")),
        ["soak"] => soak::run(&program, SOAK_HANDOFFS),
        ["soak", count] if let Ok(count) = count.parse() => soak::run(&program, count),
        ["figures"] => figures::run(&program),
        _ => {
            eprintln!("{USAGE}");
            return ExitCode::from(2);
        }
    }
    ExitCode::SUCCESS
}
