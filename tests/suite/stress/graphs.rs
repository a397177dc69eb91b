//! Graphs that copy one buffer to another through a temporary.

use memres::{DeviceBuffer, Error, Graph, Result};

use super::modelled::{MIN_LEN, Modelled};
use super::worker::Worker;

pub struct Replay {
    source: Modelled,
    target: Modelled,
    graph: Graph,
}

impl Worker<'_> {
    /// The last graph's buffers are dropped before it, or live on after it.
    pub fn capture(&mut self) -> Result<()> {
        if let Some(Replay { source, target, .. }) = self.replay.take().filter(|_| self.random.bool()) {
            self.buffers.extend([source, target]);
        }
        let (source, mut target, resource) = (self.take_buffer()?, self.take_buffer()?, self.resource());
        let (len, stream) = (self.len_for(&resource), self.random.choice(&self.own_streams).unwrap());
        let (graph, ()) = stream.capture(|| {
            let mut temporary = DeviceBuffer::<u32>::zeroed_in(len, stream, resource)?;
            memres::copy(&source.buffer.slice(..MIN_LEN)?, &mut temporary.slice_mut(..MIN_LEN)?, stream)?;
            memres::copy(&temporary.slice(..MIN_LEN)?, &mut target.buffer.slice_mut(..MIN_LEN)?, stream)?;
            Ok::<_, Error>(())
        })?;
        self.replay = Some(Replay { source, target, graph });
        Ok(())
    }

    pub fn launch_graph(&mut self) -> Result<()> {
        let Some(mut replay) = self.replay.take() else { return self.capture().and_then(|()| self.launch_graph()) };
        let Replay { source, target, graph } = &mut replay;
        self.fill_part_of(source)?;
        let stream = self.stream();
        let uses = (source.buffer.on(&stream)?, target.buffer.on_mut(&stream)?);
        // SAFETY: the guards lend both buffers to `stream`, and order this run after the last.
        unsafe { graph.launch(&stream) }?;
        drop(uses);
        target.head[..MIN_LEN].copy_from_slice(&source.head[..MIN_LEN]);
        self.replay = Some(replay);
        Ok(())
    }
}
