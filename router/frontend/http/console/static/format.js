// Figures as text.

const numbers = new Intl.NumberFormat("en-US");

export const count = (value) => numbers.format(value);

export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

export const share = (value) => {
  if (value === null) return "–";
  const rounded = Math.round(value * 100);
  return `${rounded === 100 && value < 1 ? 99 : rounded}%`; // "100%" must mean all.
};

/** A length in CSS, which is never outside its container. */
export const percent = (value) => `${(Math.min(Math.max(value, 0), 1) * 100).toFixed(2)}%`;

export function time(seconds) {
  if (seconds === null) return "–";
  if (seconds >= 0.9995) return `${Number(seconds.toFixed(seconds < 100 ? 1 : 0))}\u00a0s`;
  return `${Number((seconds * 1e3).toFixed(seconds < 0.01 ? 1 : 0))}\u00a0ms`;
}

export function size(bytes) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), units.length - 1);
  const value = bytes / 1024 ** power;
  return `${value.toFixed(power && value < 10 ? 1 : 0)}\u00a0${units[power]}`;
}

const clockFormat = new Intl.DateTimeFormat(undefined, { timeStyle: "medium" });

export const clock = (unixTime) => clockFormat.format(unixTime * 1e3);

export const STAGE_NAMES = {
  queue: "Queue",
  prefill: "Prefill",
  handoff: "Hand-off",
  decode: "Decode",
  migration: "Migration",
  preemption: "Preempted",
};
