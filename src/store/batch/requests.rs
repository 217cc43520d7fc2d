//! Merges queued jobs into one request, and divides its answer among them.
//!
//! A commit is all or nothing, so one job's stale write fails all that share it. The request is then
//! split up, until each job has the answer that it would have got alone.

use std::collections::{BTreeSet, VecDeque};
use std::sync::atomic::Ordering;

use futures_util::future::{BoxFuture, join};

use super::{AllocateJob, Batchable, Batcher, CommitJob, Job, LookupJob, ScanJob};
use crate::store::lanes::{Lane, StreamPermit};
use crate::store::{Answer, Committed, Failure, Key, StoreError, Write};
use crate::telemetry;

const ENTITY_GROUP_KEYS: usize = 25;

const MAX_SHARED_BYTES: usize = 2 << 20;

impl Batchable for LookupJob {
    fn gather(_: &Batcher, waiting: &mut VecDeque<Self>, most: usize) -> Vec<Self> {
        let (mut jobs, mut keys) = (Vec::new(), 0);
        while let Some(job) = waiting.pop_front_if(|job| keys == 0 || keys + job.input.len() <= most) {
            if job.take() {
                keys += job.input.len();
                jobs.push(job);
            }
        }
        jobs
    }

    fn send<'a>(
        batcher: &'a Batcher,
        lane: &'a Lane,
        stream: StreamPermit,
        mut jobs: Vec<Self>,
    ) -> BoxFuture<'a, ()> {
        Box::pin(async move {
            let keys: BTreeSet<&Key> = jobs.iter().flat_map(|job| &job.input).collect();
            let keys: Vec<Key> = keys.into_iter().cloned().collect();
            match batcher.request("lookup", stream, &mut jobs, batcher.store.lookup(keys.clone())).await {
                Ok(readings) => {
                    for job in jobs {
                        let reading = |key| readings[keys.partition_point(|other| other < key)].clone();
                        let _ = job.reply.send(Ok(job.input.iter().map(reading).collect()));
                    }
                }
                Err(error) if error.kind == Failure::Refused && jobs.len() > 1 => {
                    batcher.send_halves(lane, jobs).await
                }
                Err(error) => fail(jobs, &error),
            }
        })
    }
}

impl Batchable for CommitJob {
    fn gather(batcher: &Batcher, waiting: &mut VecDeque<Self>, most: usize) -> Vec<Self> {
        let most = most.min(batcher.commit_keys.load(Ordering::Relaxed));
        let (mut jobs, mut keys, mut bytes) = (Vec::<Self>::new(), BTreeSet::new(), 0);
        while let Some(job) = waiting.pop_front() {
            bytes += job.input.iter().map(Write::size).sum::<usize>();
            let fits = keys.len() + job.input.len() <= most
                && bytes <= MAX_SHARED_BYTES
                && !job.input.iter().any(|write| keys.contains(&write.key));
            if !fits && !jobs.is_empty() {
                waiting.push_front(job);
                break;
            }
            if job.take() {
                keys.extend(job.input.iter().map(|write| write.key.clone()));
                jobs.push(job);
            }
        }
        jobs
    }

    fn send<'a>(
        batcher: &'a Batcher,
        lane: &'a Lane,
        stream: StreamPermit,
        mut jobs: Vec<Self>,
    ) -> BoxFuture<'a, ()> {
        Box::pin(async move {
            jobs.retain(|job| !job.reply.is_closed());
            let keys: usize = jobs.iter().map(|job| job.input.len()).sum();
            if jobs.is_empty() {
                return;
            } else if keys > batcher.commit_keys.load(Ordering::Relaxed) && jobs.len() > 1 {
                drop(stream);
                return batcher.send_halves(lane, jobs).await;
            }
            match batcher.commit_together(stream, &mut jobs).await {
                Ok(committed) => {
                    let mut results = committed.results.into_iter();
                    for job in jobs {
                        let _ = job.reply.send(Ok(results.by_ref().take(job.input.len()).collect()));
                    }
                }
                Err(error) if jobs.len() == 1 => fail(jobs, &error),
                Err(error) => match error.kind {
                    Failure::TooManyKeys => {
                        batcher.commit_keys.store(ENTITY_GROUP_KEYS, Ordering::Relaxed);
                        batcher.send_halves(lane, jobs).await;
                    }
                    Failure::Conflict | Failure::Refused => batcher.resend_without_stale(lane, jobs).await,
                    _ => fail(jobs, &error),
                },
            }
        })
    }
}

/// Implements [`Batchable`] for a job that always has a request to itself.
macro_rules! never_shared {
    ($job:ty, $label:literal, $method:ident) => {
        impl Batchable for $job {
            fn gather(_: &Batcher, waiting: &mut VecDeque<Self>, _: usize) -> Vec<Self> {
                waiting.pop_front().filter(Job::take).into_iter().collect()
            }

            fn send<'a>(
                batcher: &'a Batcher,
                _: &Lane,
                stream: StreamPermit,
                mut jobs: Vec<Self>,
            ) -> BoxFuture<'a, ()> {
                Box::pin(async move {
                    let request = batcher.store.$method(std::mem::take(&mut jobs[0].input));
                    let answer = batcher.request($label, stream, &mut jobs, request).await;
                    let _ = jobs.remove(0).reply.send(answer);
                })
            }
        }
    };
}

never_shared!(ScanJob, "scan", scan);
never_shared!(AllocateJob, "allocate", allocate_ids);

impl Batcher {
    /// The answer to the request for `jobs`. It is abandoned once none of their callers waits.
    async fn request<I, T, A>(
        &self,
        method: &'static str,
        _stream: StreamPermit,
        jobs: &mut [Job<I, T>],
        request: BoxFuture<'_, Answer<A>>,
    ) -> Answer<A> {
        let abandoned = async {
            for job in jobs {
                job.reply.closed().await;
            }
        };
        let answer = tokio::select! {
            biased;
            answer = request => answer,
            () = abandoned => Err(StoreError::new(Failure::Unanswered, "nobody waits for the answer")),
        };
        let throttle = if method == "commit" { &self.writes } else { &self.reads };
        throttle.note(&self.host, answer.as_ref().err());
        telemetry::request(method, answer.is_ok());
        answer
    }

    /// Sends `jobs` again as two requests, after a failure that only some of them can have caused.
    async fn send_halves<J: Batchable>(&self, lane: &Lane, mut jobs: Vec<J>) {
        let second = jobs.split_off(jobs.len() / 2);
        let send = |half| async { J::send(self, lane, lane.stream().await, half).await };
        join(send(jobs), send(second)).await;
    }

    /// Fails the jobs whose precondition no longer holds, and sends the others again.
    async fn resend_without_stale(&self, lane: &Lane, mut jobs: Vec<CommitJob>) {
        let keys = jobs.iter().flat_map(|job| &job.input).map(|write| write.key.clone()).collect();
        let stream = lane.stream().await;
        let mut readings = match self.request("lookup", stream, &mut jobs, self.store.lookup(keys)).await {
            Ok(readings) => readings.into_iter(),
            Err(error) => return fail(jobs, &StoreError::new(Failure::Unsent, error.message)),
        };
        let (stale, current): (Vec<_>, Vec<_>) = jobs.into_iter().partition(|job| {
            let pairs = job.input.iter().zip(readings.by_ref());
            // Not `any`, which would stop early and leave this job's readings to the next job.
            pairs.filter(|(write, reading)| write.is_stale(reading)).count() > 0
        });
        if stale.is_empty() {
            return self.send_halves(lane, current).await;
        }
        fail(stale, &StoreError::new(Failure::Conflict, "the record has changed"));
        if !current.is_empty() {
            CommitJob::send(self, lane, lane.stream().await, current).await;
        }
    }

    /// Commits the writes of `jobs`, and keeps count of the keys that get no answer.
    async fn commit_together(&self, stream: StreamPermit, jobs: &mut [CommitJob]) -> Answer<Committed> {
        let writes: Vec<_> = jobs.iter().flat_map(|job| job.input.iter().cloned()).collect();
        let sent = self.host.now();
        writes.iter().for_each(|write| self.unanswered.lock().sent(&write.key, sent));
        let answer = self.request("commit", stream, jobs, self.store.commit(writes)).await;
        let mut unanswered = self.unanswered.lock();
        if answer.as_ref().is_err_and(|error| error.kind == Failure::Unanswered) {
            unanswered.forget_old(sent);
        } else {
            jobs.iter().flat_map(|job| &job.input).for_each(|write| unanswered.answered(&write.key));
        }
        answer
    }
}

fn fail<I, T>(jobs: Vec<Job<I, T>>, error: &StoreError) {
    for job in jobs {
        let _ = job.reply.send(Err(error.clone()));
    }
}
