// Reads the server's Prometheus text, and keeps a minute of readings for each model.

export const WINDOW_SECONDS = 60;

const SAMPLE = /^ovserve:(\w+)\{(.*)\} (\S+)$/gm;
const MODEL_LABEL = /(?:^|,)model_name="((?:[^"\\]|\\.)*)"/;

let tracks = new Map();

export function readingsOf(model) {
  return tracks.get(model)?.readings ?? [];
}

export function record(text, models) {
  const samples = parse(text);
  const time = performance.now() / 1000;
  const next = ({ name }) => [name, extend(tracks.get(name), samples.get(name) ?? {}, time)];
  tracks = new Map(models.map(next));
}

/** By model and then by metric, the values of all its samples: a graph may have several engines. */
function parse(text) {
  const samples = new Map();
  for (const [, metric, labels, value] of text.matchAll(SAMPLE)) {
    const escaped = labels.match(MODEL_LABEL)?.[1] ?? "";
    const model = escaped.replace(/\\(.)/g, (_, letter) => (letter === "n" ? "\n" : letter));
    if (!samples.has(model)) samples.set(model, {});
    (samples.get(model)[metric] ??= []).push(Number(value));
  }
  return samples;
}

function extend(track, samples, time) {
  const rate = (metric) => {
    if (!track) return 0;
    // A restarted server counts from zero again.
    return Math.max(0, sum(samples[metric]) - sum(track.samples[metric])) / (time - track.time);
  };
  const reading = {
    time,
    generated: rate("generation_tokens_total"),
    prompted: rate("prompt_tokens_total"),
    cached: rate("prefix_cache_hits_total"),
    running: sum(samples.num_requests_running),
    waiting: sum(samples.num_requests_waiting),
    cachePercent: 100 * Math.max(0, ...(samples.kv_cache_usage_perc ?? [])),
  };
  const recent = (track?.readings ?? []).filter((each) => time - each.time <= WINDOW_SECONDS);
  return { samples, time, readings: [...recent, reading] };
}

function sum(values = []) {
  return values.reduce((total, value) => total + value, 0);
}
