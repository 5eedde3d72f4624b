// Arithmetic on a curve: steps `x` in order, and values `y`. A span is [first place, end place).

/** The first place in `steps` that holds `step` or more. */
function placeOf(steps, step) {
  let [low, high] = [0, steps.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (steps[middle] < step) low = middle + 1;
    else high = middle;
  }
  return low;
}

const spanOf = ({ x }, low, high) => [placeOf(x, low), placeOf(x, Math.floor(high) + 1)];

/** The span cut into at most `count` equal ones. */
function stretches([first, end], count) {
  const size = Math.ceil((end - first) / count);
  const found = [];
  for (let start = first; start < end; start += size) found.push([start, Math.min(end, start + size)]);
  return found;
}

/** The places of the least and the greatest value, and of the first that is not finite. */
function extremes({ y }, [first, end]) {
  let least, most, gap;
  for (let at = first; at < end; at++) {
    if (!Number.isFinite(y[at])) gap ??= at;
    else {
      if (least === undefined || y[at] < y[least]) least = at;
      if (most === undefined || y[at] > y[most]) most = at;
    }
  }
  return { least, most, gap };
}

/** The places of real points that draw the same picture at a width of `count` stretches. */
function outline(curve, [first, end], count) {
  const places = stretches([first, end], count).flatMap((each) => Object.values(extremes(curve, each)));
  const kept = new Set(first < end ? [first, end - 1, ...places] : []);
  kept.delete(undefined);
  return [...kept].sort((a, b) => a - b);
}

function median(values) {
  const sorted = Float64Array.from(values).filter(Number.isFinite).sort();
  return sorted.length ? sorted[(sorted.length - 1) >> 1] / 2 + sorted[sorted.length >> 1] / 2 : undefined;
}

/** Whether it often turns round. A schedule does not, and smoothing would only move its corners. */
function isNoisy(values) {
  const moves = values.slice(1).map((value, at) => Math.sign(value - values[at])).filter(Boolean);
  return moves.filter((move, at) => move === -moves[at - 1]).length > values.length / 10;
}

/**
 * Each stretch's median, since a mean would smear a spike over steps that had none. A curve that
 * only says yes or no gets the mean, which is how often.
 */
function trend({ x, y, kept, total }, span, count) {
  const other = y.find((value) => value);
  const isFlag = kept === total && y.includes(0) && y.every((value) => !value || value === other);
  const mean = (values) => values.reduce((sum, value) => sum + (value || 0), 0) / values.length;
  const parts = stretches(span, count);
  return {
    x: parts.map(([first, end]) => x[(first + end) >> 1]),
    y: parts.map(([first, end]) => (isFlag ? mean : median)(y.subarray(first, end)) ?? null),
  };
}
