use std::{fs, path::Path};

use crate::{Batch, Device, Loader, OpenOptions, Shuffle};

const ROWS: u32 = 960;
const CHUNK_ROWS: u32 = 24;

/// A row is too short to be read alone, so that it goes through the shuffle buffer.
const WIDTH: u32 = 1000;

/// Writes an array whose every element holds the number of its row.
fn write_rows(path: &Path) {
    let metadata = serde_json::json!({
        "zarr_format": 2, "shape": [ROWS, WIDTH], "chunks": [CHUNK_ROWS, WIDTH], "dtype": "<u4", "order": "C",
        "compressor": null, "filters": null, "fill_value": 0,
    });
    fs::write(path.join(".zarray"), metadata.to_string()).unwrap();
    for chunk in 0..ROWS / CHUNK_ROWS {
        let rows = (chunk * CHUNK_ROWS..(chunk + 1) * CHUNK_ROWS).map(|row| row.to_le_bytes().repeat(WIDTH as usize));
        fs::write(path.join(format!("{chunk}.0")), rows.collect::<Vec<_>>().concat()).unwrap();
    }
}

/// A loader whose shuffle buffer holds less than half of the chunks, and whose batches are gathered by several threads.
fn loader(path: &Path) -> Loader {
    let builder = Loader::builder(path).open_options(OpenOptions::new().threads(4)).device(Device::Cpu);
    let buffer = u64::from(12 * CHUNK_ROWS * WIDTH * 4);
    builder.batch_size(40).shuffle(Shuffle::Chunks).shuffle_buffer(buffer).positions(true).build().unwrap()
}

/// The rows of a batch, which must each hold their own number.
fn checked_rows(batch: &Batch) -> Vec<i64> {
    let rows = batch.positions().unwrap().index.as_slice::<i64>().unwrap();
    let expected: Vec<_> = rows.iter().map(|&row| (row as u32).to_ne_bytes().repeat(WIDTH as usize)).collect();
    assert!(batch["data"].as_bytes().unwrap() == expected.concat(), "{rows:?}");
    rows.to_vec()
}

#[test]
fn a_loader_that_restarts_mid_epoch_gives_the_batches_that_would_have_come() {
    let folder = tempfile::tempdir().unwrap();
    write_rows(folder.path());
    let loader = loader(folder.path());
    assert!((1..u64::from(ROWS * WIDTH * 4)).contains(&loader.stats().buffer_bytes));
    let mut states = vec![loader.state_dict()];
    let mut expected = Vec::new();
    for batch in &loader {
        expected.push(checked_rows(&batch.unwrap()));
        states.push(loader.state_dict());
    }
    // Each restart cancels gathers and inherits loads, and then gives their slots to other tiles.
    for round in 0..60 {
        let first = round * 7 % (expected.len() - 3);
        loader.load_state_dict(&states[first]).unwrap();
        let count = round % 4;
        let rows: Vec<_> = loader.iter().take(count).map(|batch| checked_rows(&batch.unwrap())).collect();
        assert_eq!(rows, expected[first..first + count]);
    }
}

#[test]
fn a_damaged_tile_fails_the_batches_that_need_it_and_no_other() {
    let folder = tempfile::tempdir().unwrap();
    write_rows(folder.path());
    let expected: Vec<_> = loader(folder.path()).iter().map(|batch| checked_rows(&batch.unwrap())).collect();
    let damaged = expected[10][0] / i64::from(CHUNK_ROWS);
    fs::write(folder.path().join(format!("{damaged}.0")), [0; 4]).unwrap();
    let found: Vec<_> =
        loader(folder.path()).iter().map(|batch| batch.ok().map(|batch| checked_rows(&batch))).collect();
    let is_sound = |rows: &Vec<i64>| rows.iter().all(|row| row / i64::from(CHUNK_ROWS) != damaged);
    assert_eq!(found, expected.into_iter().map(|rows| Some(rows).filter(is_sound)).collect::<Vec<_>>());
}
