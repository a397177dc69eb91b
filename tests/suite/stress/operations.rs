//! What a thread can do, each with its effect on the model.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use memres::sim::Access;
use memres::{HostBuffer, MemoryResource, PinnedVec, Result, Shape, Transfer};

use super::modelled::{MIN_LEN, Modelled};
use super::round::Faults;
use super::worker::{Bare, Ending, InFlight, Worker};
use crate::transfers::block_on;

const MAX_BLOCKS: usize = 8;
const MAX_TRANSFERS: usize = 6;

pub struct Operation {
    pub name: &'static str,
    /// In a thousand.
    pub weight: usize,
    pub run: fn(&mut Worker<'_>) -> Result<()>,
}

macro_rules! operations {
    ($($name:ident: $weight:literal,)*) => {
        [$(Operation { name: stringify!($name), weight: $weight, run: |worker| worker.$name() }),*]
    };
}

pub const OPERATIONS: [Operation; 21] = operations! {
    replace_buffer: 150,
    replace_block: 150,
    fill: 160,
    dense_copy: 160,
    kernel: 90,
    strided_copy: 25,
    gather: 5,
    batch: 5,
    resize: 35,
    write_from_host: 10,
    read_back: 45,
    pinned_upload: 25,
    pinned_download: 35,
    pageable_transfer: 2,
    pass_on: 40,
    read_shared: 35,
    capture: 4,
    launch_graph: 10,
    replace_stream: 10,
    stall: 3,
    trim: 1,
};

fn in_flight<H: Send + 'static>(transfer: Transfer<H>, is_right: impl FnOnce(H) -> bool + 'static) -> InFlight {
    Box::new(|ending| match ending {
        Ending::Wait => Ok(is_right(transfer.wait()?)),
        Ending::Await => Ok(is_right(block_on(transfer).0?)),
        Ending::Cancel => Ok(true),
    })
}

impl Worker<'_> {
    fn with_buffer(&mut self, work: impl FnOnce(&mut Self, &mut Modelled) -> Result<()>) -> Result<()> {
        let mut buffer = self.take_buffer()?;
        work(self, &mut buffer)?;
        self.keep(buffer)
    }

    fn with_two_buffers(&mut self, work: impl FnOnce(&mut Self, &Modelled, &mut Modelled) -> Result<()>) -> Result<()> {
        self.with_buffer(|this, source| this.with_buffer(|this, target| work(this, source, target)))
    }

    fn replace_buffer(&mut self) -> Result<()> {
        let buffer = self.new_buffer()?;
        self.keep(buffer)
    }

    fn replace_block(&mut self) -> Result<()> {
        if self.round.faults == Faults::Everywhere {
            return self.replace_buffer();
        }
        if self.blocks.len() >= MAX_BLOCKS {
            let (block, stream) = (self.blocks.swap_remove(self.random.usize(..MAX_BLOCKS)), self.stream());
            let elsewhere = self.random.bool().then_some(stream);
            self.free(block, elsewhere);
        }
        let (resource, stream) = (self.resource(), self.stream());
        // SAFETY: `Bare` keeps the resource until the block is freed.
        let stamped = unsafe { self.round.rig.probe.allocate(&resource, 4 * self.len_for(&resource) - 1, &stream) }?;
        self.blocks.push(Bare { stamped, resource, stream });
        Ok(())
    }

    pub fn fill_part_of(&mut self, target: &mut Modelled) -> Result<()> {
        let (part, value) = (self.any_part_of(target), self.random.u32(..));
        target.head[part.clone()].fill(value);
        target.buffer.slice_mut(part)?.fill(value, &self.stream_or_none())
    }

    fn fill(&mut self) -> Result<()> {
        self.with_buffer(Self::fill_part_of)
    }

    fn copy_part(&mut self, source: &Modelled, target: &mut Modelled) -> Result<()> {
        let len = self.random.usize(..=source.head.len().min(target.head.len()));
        let (from, to) = (self.part_of(source, len), self.part_of(target, len));
        target.head[to.clone()].copy_from_slice(&source.head[from.clone()]);
        memres::copy(&source.buffer.slice(from)?, &mut target.buffer.slice_mut(to)?, &self.stream_or_none())
    }

    fn dense_copy(&mut self) -> Result<()> {
        self.with_two_buffers(Self::copy_part)
    }

    /// A kernel of the program's own that reads all of one buffer, and writes to another.
    fn kernel(&mut self) -> Result<()> {
        self.with_two_buffers(|this, source, target| {
            let (stream, bytes) = (this.stream(), 4 * source.buffer.len());
            let uses = (source.buffer.on(&stream)?, target.buffer.on_mut(&stream)?);
            let (from, to) = (uses.0.address(), uses.1.address());
            let invert_last = move |memory: &mut memres::sim::Memory| {
                let mut word = [0; 4];
                memory.read(from + bytes - 4, &mut word);
                memory.write(to, &word.map(|byte| !byte));
            };
            target.head[0] = !source.head.get(bytes / 4 - 1).unwrap_or(&source.rest);
            let accesses = [Access::read(from, bytes), Access::write(to, 4)];
            // SAFETY: the kernel stays within what it declares, which the guards lend to `stream`.
            Ok(unsafe { this.round.rig.simulator().launch(&stream, accesses, invert_last) }?)
        })
    }

    /// A box of these extents within a head, perhaps transposed, padded or reversed, and where its elements are.
    fn box_in(&mut self, buffer: &Modelled, [rows, columns]: [usize; 2]) -> Result<(Shape, Vec<usize>)> {
        let pitch = self.random.isize(3..=4);
        let strides = [[pitch, 1], [1, pitch], [-pitch, 1], [pitch, -1]][self.random.usize(..4)];
        let offsets =
            (0..rows * columns).map(|n| (n / columns) as isize * strides[0] + (n % columns) as isize * strides[1]);
        let first = self.part_of(buffer, MIN_LEN).start as isize - offsets.clone().min().unwrap();
        let shape = Shape::strided(&[rows, columns], &strides, first as usize)?;
        Ok((shape, offsets.map(|offset| (first + offset) as usize).collect()))
    }

    fn strided_copy(&mut self) -> Result<()> {
        self.with_two_buffers(|this, source, target| {
            let extents = [(); 2].map(|()| this.random.usize(2..=3));
            let ((from, sources), (to, targets)) = (this.box_in(source, extents)?, this.box_in(target, extents)?);
            sources.into_iter().zip(targets).for_each(|(from, to)| target.head[to] = source.head[from]);
            memres::copy(&source.buffer.view(from)?, &mut target.buffer.view_mut(to)?, &this.stream_or_none())
        })
    }

    fn gather(&mut self) -> Result<()> {
        self.with_two_buffers(|this, source, target| {
            let (indices, to) = ([(); 4].map(|()| this.random.usize(..source.head.len())), this.part_of(target, 4));
            target.head[to.clone()].copy_from_slice(&indices.map(|index| source.head[index]));
            memres::gather(&source.buffer, &indices, &mut target.buffer.slice_mut(to)?, &this.stream())
        })
    }

    fn batch(&mut self) -> Result<()> {
        self.with_two_buffers(|this, source, target| {
            let (from, to) = ([(); 2].map(|()| this.part_of(source, 4)), this.part_of(target, 8));
            target.head[to.clone()].copy_from_slice(&from.clone().map(|part| &source.head[part]).concat());
            let ([first, second], halves) = (from, target.buffer.slice_mut(to)?.split_at(0, 4)?);
            let pairs = [(source.buffer.slice(first)?, halves.0), (source.buffer.slice(second)?, halves.1)];
            memres::copy_batch(pairs, &this.stream())
        })
    }

    /// A buffer that could not be resized is kept, since it must be as it was.
    fn resize(&mut self) -> Result<()> {
        let (mut buffer, stream) = (self.take_buffer()?, self.stream_or_none());
        let len = self.len_for(buffer.buffer.resource());
        let resized =
            if len.is_multiple_of(8) { buffer.buffer.shrink_to_fit(&stream) } else { buffer.resize(len, &stream) };
        self.keep(buffer).and(resized)
    }

    fn write_from_host(&mut self) -> Result<()> {
        self.with_buffer(|this, target| {
            let part = this.any_part_of(target);
            target.head[part.clone()].copy_from_slice(&this.values(part.len()));
            target.buffer.slice_mut(part.clone())?.copy_from_host(&target.head[part], &this.stream_or_none())
        })
    }

    fn read_back(&mut self) -> Result<()> {
        self.with_buffer(|this, source| source.is_intact(&this.stream_or_none()).map(|is_right| this.expect(is_right)))
    }

    /// Keeps a transfer going, and ends an earlier one if there are too many.
    fn keep_transfer(&mut self, transfer: InFlight) -> Result<()> {
        self.transfers.push(transfer);
        if self.transfers.len() <= MAX_TRANSFERS {
            return Ok(());
        }
        let ending = match self.random.u8(..32) {
            0 => Ending::Await,
            1..10 => Ending::Cancel,
            _ => Ending::Wait,
        };
        self.transfers.remove(0)(ending).map(|is_right| self.expect(is_right))
    }

    fn upload<H>(&mut self, holding: impl FnOnce(&[u32]) -> Result<H>) -> Result<()>
    where
        H: Deref<Target = [u32]> + Send + 'static,
    {
        self.with_buffer(|this, target| {
            let part = this.any_part_of(target);
            let values = this.values(part.len());
            target.head[part.clone()].copy_from_slice(&values);
            let transfer = target.buffer.slice_mut(part)?.upload(holding(&values)?, &this.stream_or_none())?;
            let transfer = in_flight(transfer, move |host| *host == values);
            match this.round.faults {
                Faults::None => this.keep_transfer(transfer),
                // Only its end tells whether the model is right.
                _ => transfer(Ending::Wait).map(|is_right| this.expect(is_right)),
            }
        })
    }

    fn download<H>(&mut self, of_len: impl FnOnce(usize) -> Result<H>) -> Result<()>
    where
        H: DerefMut<Target = [u32]> + Send + 'static,
    {
        self.with_buffer(|this, source| {
            let expected = source.head.clone();
            let transfer =
                source.buffer.slice(..expected.len())?.download(of_len(expected.len())?, &this.stream_or_none())?;
            this.keep_transfer(in_flight(transfer, move |host| *host == expected))
        })
    }

    fn pinned_upload(&mut self) -> Result<()> {
        let mut pinned = PinnedVec::new(&self.round.rig.device)?;
        self.upload(|values| pinned.extend_from_slice(values).map(|()| pinned))
    }

    fn pinned_download(&mut self) -> Result<()> {
        let device = &self.round.rig.device;
        self.download(|len| HostBuffer::zeroed(len, device))
    }

    fn pageable_transfer(&mut self) -> Result<()> {
        if self.random.bool() {
            self.upload(|values| Ok(values.to_vec()))
        } else {
            self.download(|len| Ok(vec![0; len]))
        }
    }

    fn pass_on(&mut self) -> Result<()> {
        let (ours, mut passed_on) = (self.take_buffer()?, self.round.passed_on.lock().unwrap());
        passed_on.push(ours);
        let theirs = (passed_on.len() > 4).then(|| passed_on.remove(0));
        drop(passed_on);
        theirs.map_or(Ok(()), |buffer| self.keep(buffer))
    }

    fn read_shared(&mut self) -> Result<()> {
        let published = self.round.published.lock().unwrap().clone();
        let source = match published.filter(|_| self.random.u8(..40) > 0) {
            Some(source) => source,
            None => {
                let source = Arc::new(self.take_buffer()?);
                let _replaced = self.round.published.lock().unwrap().replace(source.clone());
                source
            }
        };
        self.with_buffer(|this, target| this.copy_part(&source, target))
    }

    fn replace_stream(&mut self) -> Result<()> {
        let index = self.random.usize(..self.own_streams.len());
        self.own_streams[index] = self.round.rig.device.new_stream()?;
        Ok(())
    }

    fn stall(&mut self) -> Result<()> {
        let gate = self.stream().stall()?;
        self.gates.send(gate).unwrap();
        Ok(())
    }

    fn trim(&mut self) -> Result<()> {
        self.resource().trim().map(drop)
    }
}
