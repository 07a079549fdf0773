//! Collectives between threads.

use crate::Result;
use crate::backend::Mailbox;
use crate::error::require;
use crate::program::kernels::{HostMemory, sum_in_order};
use crate::program::{Collective, Mat, Transfer};
use crate::values::decode;
use gpu_kernels::operands::ElementAccess;

pub fn run(memory: &mut HostMemory, mailbox: &Mailbox, collective: &Collective<Mat>) -> Result<()> {
    collective.validate()?;
    let collective = collective.settled(|extent| [0, 1].map(|col| memory.word(extent, 0, col).into()));
    let group = collective.group;
    let (sends, receives) = collective.messages();
    let mut outgoing = Vec::new();
    for send in &sends {
        let mut bytes = Vec::with_capacity(send.bytes() as usize);
        rows(memory, send)?.into_iter().for_each(|row| bytes.extend_from_slice(memory.row(&send.data, row)));
        outgoing.push((group.rank(send.member), bytes));
    }
    let sources: Vec<usize> = receives.iter().map(|receive| group.rank(receive.member)).collect();
    let messages = mailbox.exchange(outgoing, &sources)?;
    for ((receive, message), source) in receives.iter().zip(&messages).zip(sources) {
        let sent = message.len() as u64;
        let expected = receive.bytes();
        require!(sent == expected, "rank {source} sent {sent} bytes where {expected} were expected");
    }

    if collective.sums() {
        let out = receives[0].data;
        memory.write(&out, &sum_in_order(messages.iter().map(|message| decode(out.dtype, message))));
        return Ok(());
    }
    for (receive, message) in receives.iter().zip(&messages) {
        let row_bytes = (receive.data.cols * receive.data.dtype.bytes()).max(1) as usize;
        for (row, bytes) in rows(memory, receive)?.into_iter().zip(message.chunks(row_bytes)) {
            memory.row_mut(&receive.data, row).copy_from_slice(bytes);
        }
    }
    Ok(())
}

/// The rows of its matrix that a message is made of.
fn rows(memory: &HostMemory, transfer: &Transfer<Mat>) -> Result<Vec<u64>> {
    let count = transfer.data.rows;
    let rows = transfer.rows.map_or_else(|| (0..count).collect(), |index| memory.indices(&index));
    require!(rows.iter().all(|&row| row < count), "an index names a row past the {count} that there are");
    Ok(rows)
}
