// Writes entities with Google's Node.js client, and saves what the emulator then holds as the fixture
// of tests/rest/interop.rs. In this folder: npm install && ../../emulator/run npm run capture
import { writeFileSync } from "node:fs";
import { Datastore } from "@google-cloud/datastore";

const projectId = "fixture-project";
const namespace = "fixture-namespace";
const host = process.env.DATASTORE_EMULATOR_HOST;
if (!host) throw new Error("DATASTORE_EMULATOR_HOST is not set: put emulator/run before the command");
// Even with an emulator, the client would otherwise look for a metadata server and run gcloud.
process.env.METADATA_SERVER_DETECTION = "none";
process.env.GOOGLE_CLOUD_PROJECT = projectId;

const datastore = new Datastore({ projectId, namespace });
const largestId = "9223372036854775807";
const friend = datastore.key(["User", "zoë/😀"]);
await datastore.save([
  {
    key: datastore.key(["Company", "acme", "User", datastore.int(largestId)]),
    excludeFromIndexes: ["bio", "avatar", "notes[]", "address.directions", "orders[].memo"],
    data: {
      points: 32,
      smallest: datastore.int("-9223372036854775808"),
      ratio: 0.1 + 0.2,
      whole: datastore.double(2),
      negativeZero: datastore.double(-0),
      unusual: [NaN, Infinity, -Infinity].map((number) => datastore.double(number)),
      active: false,
      nickname: null,
      empty: "",
      bio: 'é "quoted" \\ \n \u0000 😀 '.repeat(80),
      avatar: Buffer.from([0, 251, 255, 254]),
      joined: new Date("2020-02-29T12:34:56.789Z"),
      born: new Date("0001-01-01T00:00:00Z"),
      until: new Date("9999-12-31T23:59:59.999Z"),
      home: datastore.geoPoint({ latitude: -33.8568, longitude: 151.2153 }),
      origin: datastore.geoPoint({ latitude: 0, longitude: 0 }),
      friend,
      archive: datastore.key({ namespace: "cold", path: ["Archive", 7] }),
      tags: ["a", "b"],
      notes: ["not", "indexed"],
      mixed: [1, "two", null, true, { three: 3 }],
      none: [],
      nothing: {},
      address: { floor: 3, directions: "left", geo: { tags: ["deep"] } },
      orders: [{ total: 9.5, memo: "gift" }, { total: 12 }],
    },
  },
  { key: friend, excludeFromIndexes: ["points"], data: { points: 32 } },
]);

const paths = [
  [
    { kind: "Company", name: "acme" },
    { kind: "User", id: largestId },
  ],
  [{ kind: "User", name: friend.name }],
];
const entities = [];
for (const path of paths) {
  const reply = await fetch(`http://${host}/v1/projects/${projectId}:lookup`, {
    method: "POST",
    headers: { "content-type": "application/json" },
    body: JSON.stringify({ keys: [{ partitionId: { projectId, namespaceId: namespace }, path }] }),
  });
  entities.push(JSON.parse(await reply.text()).found[0].entity);
}

// JavaScript would print the double 2.0 as 2, and -0.0 as 0.
const json = JSON.stringify(
  entities,
  (name, value) =>
    name === "doubleValue" && Number.isInteger(value) ? `<${Object.is(value, -0) ? "-0" : value}.0>` : value,
  2,
);
writeFileSync(new URL("node-entities.json", import.meta.url), `${json.replace(/"<(-?\d+\.0)>"/g, "$1")}\n`);
