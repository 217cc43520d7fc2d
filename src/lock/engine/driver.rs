//! The task that serves one line.

use std::future::{pending, poll_fn};
use std::sync::Arc;
use std::task::Poll;

use futures_util::future::{BoxFuture, Either};
use tracing::Instrument;

use super::Line;
use super::plan::Duty;
use super::sync::{Goal, sync, tell_trouble};
use crate::store::{Decision, Update};

pub(super) fn spawn(line: Arc<Line>) {
    let (host, driver) = (line.registry.link.host.clone(), Driver(line));
    host.spawn(async move { driver.run().await });
}

/// There are four at most, and mostly none, for which a plain list takes no memory.
fn finish_one(polls: &mut Vec<BoxFuture<'static, ()>>) -> impl Future<Output = ()> {
    poll_fn(|context| {
        let finished = polls.iter_mut().position(|poll| poll.as_mut().poll(context).is_ready());
        finished.map_or(Poll::Pending, Poll::Ready).map(|index| drop(polls.remove(index)))
    })
}

struct Driver(Arc<Line>);

impl Driver {
    async fn run(&self) {
        let line = &self.0;
        let host = &line.registry.link.host;
        let mut polls = Vec::new();
        loop {
            let duty = line.local.lock().next_duty(polls.len());
            let until = match duty {
                Duty::Sync => {
                    polls.clear();
                    let _slot = line.registry.updates.acquire().await;
                    // Boxed, so that a line at rest takes little memory.
                    Box::pin(self.sync().instrument(tracing::debug_span!("lock", name = &*line.name))).await;
                    continue;
                }
                Duty::Poll => {
                    polls.push(self.poll());
                    continue;
                }
                Duty::Done if self.retire() => return,
                Duty::Done => None,
                Duty::Rest(until) => until,
            };
            let timer =
                until.map_or(Either::Left(pending()), |moment| Either::Right(host.sleep_until(moment)));
            tokio::select! {
                biased;
                () = finish_one(&mut polls) => {}
                () = line.wake.notified() => {}
                () = timer => {}
            }
        }
    }

    async fn sync(&self) {
        let line = &self.0;
        let _turn = line.turn.lock().await;
        // Whoever had the turn may have done the work.
        if matches!(line.local.lock().next_duty(0), Duty::Sync) {
            // The callers have been told of any error.
            let _ = sync(std::slice::from_ref(line), Goal::Routine).await;
        }
    }

    fn poll(&self) -> BoxFuture<'static, ()> {
        let line = self.0.clone();
        let (mut cells, epoch, horizon, haste) = {
            let mut local = line.local.lock();
            local.contact.ask(line.registry.link.host.now());
            ([local.cell.clone()], local.contact.epoch, local.next_number, local.haste(false))
        };
        Box::pin(async move {
            let how = Update {
                haste,
                on_trouble: Some(tell_trouble(std::slice::from_ref(&line))),
                ..Update::default()
            };
            let read = line.registry.link.update(&mut cells, how, |view| {
                Ok(if view.fresh { Decision::Keep(()) } else { Decision::Read })
            });
            let result = read.await;
            let ([cell], mut local) = (cells, line.local.lock());
            match result {
                _ if local.contact.epoch != epoch || local.contact.is_updating() => {}
                Ok(_) if cell.time() >= local.cell.time() => local.observe(cell, horizon, false),
                Ok(_) => {}
                Err(error) => local.failed(&error),
            }
            drop(local);
            line.has_seen_record();
        })
    }

    /// Takes the line out of the registry, unless a caller has it or has just left it work.
    fn retire(&self) -> bool {
        let mut lines = self.0.registry.lines.lock();
        let mut local = self.0.local.lock();
        if local.users == 0 && local.chore.is_none() {
            lines.remove(&self.0.name);
            local.close();
        }
        local.closed
    }
}

impl Drop for Driver {
    /// A client can outlive a runtime. Its callers must then not wait for this task.
    fn drop(&mut self) {
        let mut lines = self.0.registry.lines.lock();
        let mut local = self.0.local.lock();
        if !local.closed {
            lines.remove(&self.0.name);
            local.close();
        }
    }
}
