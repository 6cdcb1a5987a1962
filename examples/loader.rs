//! Runs a shuffled epoch over an array, stopping halfway to save its state and going on in a second loader.
//!
//!     cargo run --example loader -- ARRAY

use std::{env, error::Error};

use zarrdirect::{Batch, DataType, Device, Field, Loader, LoaderState, Shuffle};

fn main() -> Result<(), Box<dyn Error>> {
    let path = env::args().nth(1).ok_or("give the path of an array")?;
    let options = Loader::builder(path)
        .field("x", Field::default().dtype(DataType::Float64))
        .batch_size(16)
        .shuffle(Shuffle::Auto)
        .device(Device::Cpu);

    let first = options.clone().build()?;
    let mut total = sum(first.iter().take(first.len() as usize / 2))?;
    let saved = serde_json::to_string(&first.state_dict())?;

    let second = options.build()?;
    second.load_state_dict(&serde_json::from_str::<LoaderState>(&saved)?)?;
    total += sum(second.iter())?;

    println!("{} and then {} batches, whose values sum to {total}", first.stats().batches, second.stats().batches);
    Ok(())
}

fn sum(batches: impl Iterator<Item = zarrdirect::Result<Batch>>) -> zarrdirect::Result<f64> {
    batches.map(|batch| Ok(batch?["x"].as_slice::<f64>()?.iter().sum::<f64>())).sum()
}
