// Does the benchmark's jobs with Google's lock or with the bare insert and delete.
// It reads a job from each line of its input and prints a report; compare/job.rs describes both.
import { createRequire } from 'node:module';
import { createInterface } from 'node:readline';
import { setTimeout as sleep } from 'node:timers/promises';

import { DatastoreLock } from '@google-automations/datastore-lock';
import { Datastore, DatastoreRequest } from '@google-cloud/datastore';
import { logger } from 'gcf-utils';

/**
 * @typedef {object} Job
 * @property {string[][]} tasks
 * @property {'hold' | 'update' | 'keep'} work
 * @property {number} grants
 * @property {number} seconds
 * @property {number} hold_ms
 * @property {number} think_ms
 * @property {number | null} lease_ms
 *
 * @typedef {object} Turn
 * @property {string} name
 * @property {number} asked
 * @property {number} [granted]
 * @property {number} [worked]
 * @property {number} [released]
 * @property {number} [count]
 *
 * @typedef {object} Lock
 * @property {() => Promise<boolean>} acquire False if it should be called again.
 * @property {() => Promise<boolean>} release Likewise.
 * @property {() => void} [abandon] Makes a waiting `acquire` send no more requests.
 */

if (!process.env.DATASTORE_EMULATOR_HOST || process.env.METADATA_SERVER_DETECTION !== 'none') {
  throw new Error('this only runs on an emulator: use benches/run');
}

// Google's lock logs each step to standard output, which would cost it time and garble the reports.
logger.debug = logger.error = () => {};

const ALREADY_EXISTS = 6;
const ABORTED = 10;
const datastore = new Datastore();
const noUsage = () => ({ requests: 0, reads: 0, writes: 0, deletes: 0 });
let usage = noUsage();

// Google's lock brings an older client of its own.
/** @type {typeof import('@google-cloud/datastore')} */
const lockClient = createRequire(import.meta.resolve('@google-automations/datastore-lock'))('@google-cloud/datastore');

// These clients speak gRPC, which the relay only delays, so their requests are counted here.
for (const { prototype } of new Set([DatastoreRequest, lockClient.DatastoreRequest])) {
  const send = prototype.request_;
  /** @type {typeof send} */
  prototype.request_ = function (config, callback) {
    const bill = usage;
    bill.requests += 1;
    send.call(this, config, (error, reply) => {
      if (!error) {
        bill.reads += config.reqOpts?.keys?.length ?? 0;
        for (const mutation of config.reqOpts?.mutations ?? []) {
          bill[mutation.delete ? 'deletes' : 'writes'] += 1;
        }
      }
      callback(error, reply);
    });
  };
}

/** @type {Record<string, (name: string, job: Job) => Lock>} */
const LOCKS = {
  google(name, job) {
    const lock = new DatastoreLock('bench', name, job.lease_ms ?? undefined);
    return {
      // After a commit conflict, its rollback fails and it throws.
      acquire: () => lock.acquire().catch(() => false),
      release: () => lock.release().catch(() => false),
      abandon: () => Reflect.set(lock, 'lockAcquireTimeout', 0),
    };
  },

  bare(name) {
    const key = datastore.key(['bare', name]);
    /** @param {Promise<unknown>} request */
    const succeeds = (request) =>
      request.then(
        () => true,
        (error) => {
          if (error.code !== ALREADY_EXISTS && error.code !== ABORTED) throw error;
          return sleep(25 + Math.random() * 50, false);
        },
      );
    return {
      acquire: () => succeeds(datastore.insert({ key, data: {} })),
      release: () => succeeds(datastore.delete(key)),
    };
  },
};

/** Seconds on a clock that all processes of this machine share. */
const now = () => Number(process.hrtime.bigint()) / 1e9;

/** @param {string} name */
async function increment(name) {
  const key = datastore.key(['counters', name]);
  const [entity] = await datastore.get(key);
  const count = (entity?.count ?? 0) + 1;
  await datastore.save({ key, data: { count } });
  return count;
}

/** @param {Job} job */
async function take(job) {
  /** @type {Turn[]} */
  const turns = [];
  /** @type {Set<Lock>} */
  const waiting = new Set();
  const end = new AbortController();
  const timer = setTimeout(() => end.abort(), job.seconds * 1000);
  let finished = 0;
  usage = noUsage();

  /** @param {string} name */
  async function takeTurn(name) {
    const lock = LOCKS[process.argv[2]](name, job);
    /** @type {Turn} */
    const turn = { name, asked: now() };
    turns.push(turn);
    waiting.add(lock);
    while (!(await lock.acquire())) {
      if (end.signal.aborted) return;
    }
    turn.granted = now();
    waiting.delete(lock);
    if (job.work !== 'keep') {
      if (job.work === 'update') turn.count = await increment(name);
      if (job.hold_ms) await sleep(job.hold_ms);
      turn.worked = now();
      while (!(await lock.release())) {
        if (end.signal.aborted) return;
      }
      turn.released = now();
    }
    if (++finished === job.grants) end.abort();
  }

  /** @param {string[]} names */
  async function task(names) {
    do {
      for (const name of names) {
        if (job.think_ms) await sleep(Math.random() * 2 * job.think_ms);
        if (end.signal.aborted) return;
        await takeTurn(name);
      }
    } while (job.work !== 'keep');
  }

  const ended = new Promise((resolve) => end.signal.addEventListener('abort', resolve));
  for (const names of job.tasks) void task(names);
  await ended;
  clearTimeout(timer);
  for (const lock of waiting) lock.abandon?.();
  return { turns, usage };
}

for await (const line of createInterface({ input: process.stdin })) {
  const order = JSON.parse(line);
  // Kept locks are not renewed, and their names are not used again, so they need no release.
  console.log(JSON.stringify(order.take ? await take(order.take) : {}));
}
process.exit(0);
