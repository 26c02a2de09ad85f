//! What kvferry costs beyond moving one request's bytes, as a Markdown table.
//!
//! Engines share a secret, and run in separate processes but where a row says otherwise. Blocks are
//! shuffled for every pull. Bytes are checked outside the timed part.

mod calls;
mod pair;
mod scale;
mod sharing;
mod standing;

use std::path::Path;
use std::time::Duration;

use self::pair::Pair;
use crate::Setup;
use crate::host::{Geometry, Memory};

const TRANSPORTS: [&str; 2] = ["shm", "tcp"];

/// Qwen2.5-7B in fp8, with room for a gibibyte and a few small requests.
const QWEN: Geometry =
    Geometry { layers: 28, heads: 4, cell_bytes: 256, block_tokens: 16, blocks: 2400 };
const SHORT_BLOCKS: usize = 4;
const CHAT_BLOCKS: usize = 128;

/// Measures everything, and prints the table.
pub fn run(program: &Path) {
    let [first, second] = TRANSPORTS.map(|transport| {
        let mut setup = Setup::new(program, &[transport]);
        setup.memory = Memory::Private;
        measure(&setup)
    });
    println!("| Median | {} | Goal |\n|---|---|---|---|", TRANSPORTS.join(" | "));
    for (first, second) in first.iter().zip(&second) {
        println!("| {} | {} | {} | {} |", first.what, first.cell(), second.cell(), first.goal);
    }
}

fn measure(setup: &Setup) -> Vec<Row> {
    let pair = Pair::start(setup, QWEN);
    let chat = pair.repeat(CHAT_BLOCKS, 101);
    let mut rows = vec![Row::new("A `chat` pull", time(chat.elapsed))];
    rows.extend(calls::serving_thread(setup, chat));
    rows.extend(sharing::short_behind_long(&pair));
    rows.extend(sharing::many_consumers(&pair));
    drop(pair);
    rows.extend(calls::first_contact(setup, chat.elapsed));
    rows.extend(calls::many_pieces(setup));
    rows.extend(scale::long_tables(setup));
    rows.extend(standing::idle_peers(setup));
    rows.extend(standing::many_holds(setup));
    rows
}

/// One transport's part of a row.
struct Row {
    what: String,
    figure: String,
    goal: &'static str,
    met: bool,
}

impl Row {
    fn new(what: impl Into<String>, figure: String) -> Self {
        Self { what: what.into(), figure, goal: "", met: true }
    }

    fn goal(self, goal: &'static str, met: bool) -> Self {
        Self { goal, met, ..self }
    }

    fn cell(&self) -> String {
        if self.met { self.figure.clone() } else { format!("**{} (missed)**", self.figure) }
    }
}

fn time(time: Duration) -> String {
    let number = format!("{time:.1?}").replace(".0n", "n");
    let (number, unit) = number.split_at(number.find(char::is_alphabetic).unwrap());
    format!("{number} {unit}")
}

fn median<T: Ord>(values: impl IntoIterator<Item = T>) -> T {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort();
    values.swap_remove(values.len() / 2)
}
