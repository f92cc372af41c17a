// Routes the edges between placed nodes.
//
// An edge to the next row is one curve. The other edges of a stream share a lane: a vertical
// line beside the nodes, with a branch to each reader.

import { nearestFree, shareRows } from "./layout.js";

const LANE_GAP = 15;
const CORNER = 6;
const BEND = 20;
const PORT_OFFSETS = [0, 12, -12, 6, -6];

/** Each wire has its `kind`, its `edges`, a path for each of them, and a place for its label. */
export function route({ nodes, edges }) {
  const isShort = (edge) => edge.kind !== "back" && edge.target.first === edge.source.first + 1;
  const id = (node) => nodes.indexOf(node);
  const groups = (list, key) => [...Map.groupBy(list, key).values()];
  const short = groups(edges.filter(isShort), (edge) =>
    [id(edge.source), id(edge.target), edge.kind].join(),
  );
  // All the side packets of a node travel together.
  const long = groups(
    edges.filter((edge) => !isShort(edge)),
    (edge) => [id(edge.source), edge.kind, edge.kind === "side" ? "" : edge.name].join(),
  );
  const board = { nodes, lanes: [], portsUsed: new Map() };
  // Shorter lanes go first, and so lie nearer to the nodes and are crossed less.
  long.sort((a, b) => rowsOf(a).length - rowsOf(b).length);
  return [...short.map(direct), ...long.map((group) => alongLane(group, board))];
}

function direct(edges) {
  const { source, target, kind } = edges[0];
  const [from, to] = [portToward(source, target.x), portToward(target, source.x)];
  const path = `M${from} ${source.bottom}V${source.floor}${bend(from, source.floor, to, target.ceiling)}V${target.top}`;
  // Edges that fan out or join are labelled on their outer side.
  const fansOut = source.outgoing.some(
    (edge) => edge.target !== target && edge.target.first === target.first,
  );
  const leftward = fansOut ? to < from - 1 : from < to - 1;
  const x = leftward ? Math.min(from, to) - 6 : Math.max(from, to) + 6;
  const label = { x, y: (source.floor + target.ceiling) / 2 + 2, leftward };
  return { kind, edges, paths: [{ d: path, source, target }], label };
}

function alongLane(edges, board) {
  const { source, kind } = edges[0];
  const x = claimLane(edges, board);
  const targets = [...new Set(edges.map((edge) => edge.target))];
  const branches = targets.map((target) =>
    enter(target, x, target.first > source.first ? 1 : -1, board),
  );
  const start = leave(source, x, kind === "back" ? -1 : 1, board);
  const paths = targets.map((target, index) => ({ d: start + branches[index], source, target }));
  const nearest = targets.reduce((a, b) => (a.first < b.first ? a : b));
  const y = (source.top + source.bottom + nearest.top + nearest.bottom) / 4;
  return { kind, edges, paths, label: { x, y, upright: true } };
}

function rowsOf(edges) {
  const rows = edges.flatMap((edge) => [edge.source.first, edge.target.first]);
  const [first, last] = [Math.min(...rows), Math.max(...rows)];
  return { first, last, length: last - first };
}

/** Streams keep to the right of their nodes, back edges to the left, and side packets to their readers. */
function claimLane(edges, { nodes, lanes }) {
  const { source, kind } = edges[0];
  const rows = rowsOf(edges);
  const passed = kind === "back" ? rows : { first: rows.first + 1, last: rows.last - 1 };
  const others = [
    ...nodes.filter((node) => shareRows(node, passed)),
    ...lanes.filter((lane) => shareRows(lane, rows)),
  ];
  const lean = { stream: 1, back: -1, side: Math.sign(edges.at(-1).target.x - source.x) }[kind];
  const x = nearestFree(source.x + lean, 0, others, LANE_GAP);
  lanes.push({ ...rows, x, width: 0 });
  return x;
}

/** From a node to its lane: out of its side if the way is clear, else out of its bottom. */
function leave(node, x, direction, board) {
  const port = sidePort(node, x, board);
  if (port) {
    return `M${port.x} ${port.y}H${x - port.side * CORNER}Q${x} ${port.y} ${x} ${port.y + direction * CORNER}`;
  }
  const from = portToward(node, x);
  const start = `M${from} ${node.bottom}V${node.floor}`;
  if (direction > 0) return start + bend(from, node.floor, x, node.floor + BEND);
  return `${start}C${from} ${node.floor + BEND} ${x} ${node.floor + BEND} ${x} ${node.floor}`;
}

/** From a lane to a node: into its side if the way is clear, else into its top. */
function enter(node, x, direction, board) {
  const port = sidePort(node, x, board);
  if (port) {
    return `V${port.y - direction * CORNER}Q${x} ${port.y} ${x - port.side * CORNER} ${port.y}H${port.x}`;
  }
  const to = portToward(node, x);
  const y = node.ceiling - BEND;
  if (direction > 0) return `V${y - 10}${bend(x, y - 10, to, node.ceiling)}V${node.top}`;
  return `V${node.ceiling}C${x} ${y} ${to} ${y} ${to} ${node.ceiling}V${node.top}`;
}

function sidePort(node, x, { nodes, portsUsed }) {
  const side = Math.sign(x - node.x);
  const edge = node.x + (side * node.width) / 2;
  const [left, right] = [Math.min(edge, x), Math.max(edge, x)];
  const inTheWay = (other) =>
    other !== node &&
    shareRows(other, node) &&
    other.x + other.width / 2 > left &&
    other.x - other.width / 2 < right;
  if (side * (x - edge) < CORNER || nodes.some(inTheWay)) return null;

  const key = [nodes.indexOf(node), side].join();
  const used = portsUsed.get(key) ?? 0;
  portsUsed.set(key, used + 1);
  const offset = node.role ? 0 : PORT_OFFSETS[used % PORT_OFFSETS.length];
  return { side, x: edge, y: (node.top + node.bottom) / 2 + offset };
}

/** A point on the top or bottom of a node, which leans toward the other end so that edges fan out. */
function portToward(node, x) {
  const limit = node.width / 2 - 14;
  return node.x + limit * Math.tanh((x - node.x) / (2.5 * limit));
}

function bend(fromX, fromY, toX, toY) {
  const middle = (fromY + toY) / 2;
  return `C${fromX} ${middle} ${toX} ${middle - 6} ${toX} ${toY - 6}`;
}
