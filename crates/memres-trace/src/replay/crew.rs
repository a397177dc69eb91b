//! Playing a workload's threads side by side.

use std::mem::DropGuard;
use std::sync::RwLock;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use memres::{Block, MemoryResource};

use super::{Replay, ReplayError, Result, empty_slots};
use crate::Workload;
use crate::workload::Call;

/// The calls of each thread.
#[derive(Debug)]
pub(super) struct Crew(Vec<Part>);

/// Each call's `thread` is the one that frees the block, and its `slot` is one of that thread's.
#[derive(Clone, Debug, Default)]
struct Part {
    calls: Vec<Call>,
    slots: usize,
}

enum Message {
    Block(u32, Block),
    Stop,
}

impl Crew {
    pub(super) fn new(workload: &Workload) -> Self {
        let mut freed_by = vec![0; workload.allocations()];
        workload.calls.iter().filter(|call| call.frees).for_each(|call| freed_by[call.block as usize] = call.thread);
        let mut parts = vec![Part::default(); workload.threads()];
        let mut own_slots: HashMap<(u32, u32), u32> = HashMap::default();
        let mut slot_of = vec![0; workload.slots];
        for call in &workload.calls {
            let owner = freed_by[call.block as usize];
            if !call.frees {
                let slots = &mut parts[owner as usize].slots;
                let mut new_slot = || std::mem::replace(slots, *slots + 1) as u32;
                // A block from another thread can arrive at any time, so it shares its slot with none.
                slot_of[call.slot as usize] = match owner == call.thread {
                    true => *own_slots.entry((owner, call.slot)).or_insert_with(new_slot),
                    false => new_slot(),
                };
            }
            parts[call.thread as usize].calls.push(Call { slot: slot_of[call.slot as usize], thread: owner, ..*call });
        }
        Self(parts)
    }

    /// Whether each thread frees its own blocks, and so can repeat its calls without regard to the others.
    pub(super) fn is_independent(&self) -> bool {
        self.0.iter().zip(0..).all(|(part, thread)| part.calls.iter().all(|call| call.thread == thread))
    }

    /// The time from the first thread's start to the last one's end.
    pub(super) fn play<R: MemoryResource + ?Sized>(
        &self,
        replay: &Replay<'_>,
        resource: &R,
        rounds: usize,
        visit: impl Fn(&Call) + Sync,
    ) -> Result<Duration> {
        replay.prepare(resource)?;
        let (mail, inboxes): (Vec<_>, Vec<_>) = self.0.iter().map(|_| mpsc::channel()).unzip();
        let new_worker =
            |((part, inbox), thread): ((&Part, _), _)| Worker { thread, slots: empty_slots(part.slots), inbox };
        let mut workers: Vec<_> = self.0.iter().zip(inboxes).zip(0..).map(new_worker).collect();
        // Unlike a barrier, this opens even if some thread could not be started.
        let gate = RwLock::new(());

        let spans: Result<Vec<_>> = thread::scope(|scope| {
            let closed = gate.write();
            let (mail, gate, visit) = (&mail[..], &gate, &visit);
            let mut threads = Vec::new();
            for (worker, part) in workers.iter_mut().zip(&self.0) {
                // Tells every thread to stop waiting, when one fails, panics or cannot be started.
                let alarm =
                    DropGuard::new(mail, |mail| mail.iter().for_each(|thread| drop(thread.send(Message::Stop))));
                threads.push(thread::Builder::new().spawn_scoped(scope, move || {
                    drop(gate.read());
                    let start = Instant::now();
                    (0..rounds).try_for_each(|_| worker.play(&part.calls, replay, resource, mail, visit))?;
                    DropGuard::dismiss(alarm);
                    Ok((start, Instant::now()))
                }));
            }
            drop(closed);
            let join = |thread: thread::ScopedJoinHandle<'_, _>| {
                thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            };
            threads.into_iter().map(|thread| join(thread.map_err(ReplayError::Spawn)?)).collect()
        });

        replay.abandon(resource, workers.into_iter().flat_map(Worker::into_blocks));
        let span = spans?.into_iter().reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
        Ok(span.map_or(Duration::ZERO, |(start, end)| end - start))
    }
}

struct Worker {
    thread: u32,
    slots: Vec<Option<Block>>,
    inbox: Receiver<Message>,
}

impl Worker {
    fn play<R: MemoryResource + ?Sized>(
        &mut self,
        calls: &[Call],
        replay: &Replay<'_>,
        resource: &R,
        mail: &[Sender<Message>],
        visit: impl Fn(&Call),
    ) -> Result<()> {
        for call in calls {
            if call.frees {
                // The thread that raised the alarm reports why.
                let Some(block) = self.take(call.slot) else { return Ok(()) };
                visit(call);
                // SAFETY: the block is the resource's, and no work has used it.
                unsafe { resource.deallocate(block, replay.stream(call)) };
                continue;
            }
            let block = resource.allocate(memres::layout(call.size)?, replay.stream(call))?;
            visit(call);
            if call.thread == self.thread {
                self.slots[call.slot as usize] = Some(block);
            } else {
                // Inboxes outlive the threads, so this cannot fail.
                let _ = mail[call.thread as usize].send(Message::Block(call.slot, block));
            }
        }
        Ok(())
    }

    /// Waits for the slot's block, or for the alarm.
    #[inline]
    fn take(&mut self, slot: u32) -> Option<Block> {
        while self.slots[slot as usize].is_none() {
            let Ok(Message::Block(arrived, block)) = self.inbox.recv() else { return None };
            self.slots[arrived as usize] = Some(block);
        }
        self.slots[slot as usize].take()
    }

    fn into_blocks(self) -> impl Iterator<Item = Block> {
        let block = |message| if let Message::Block(_, block) = message { Some(block) } else { None };
        let unread: Vec<_> = self.inbox.try_iter().filter_map(block).collect();
        self.slots.into_iter().flatten().chain(unread)
    }
}
