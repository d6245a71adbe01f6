import { useEffect, useState } from "preact/hooks";
import { ApiError, messageOf, request, UNREACHABLE } from "../api";

const WINDOW_SECONDS = 120;
const POLL_MILLISECONDS = 1000;
const TIMEOUT_MILLISECONDS = 10_000;

/** One reading of /metrics. */
export interface Scrape {
  seconds: number;
  /** By "engine name", with the name's prefix gone and its other labels summed. */
  values: Map<string, number>;
  /** Requests that have ended with a 4xx, and with a 5xx. They belong to no model. */
  refused: number;
  failed: number;
}

export interface History {
  scrapes: Scrape[];
  failure?: string;
}

function parseScrape(text: string, seconds: number): Scrape {
  const scrape: Scrape = { seconds, values: new Map(), refused: 0, failed: 0 };
  for (const [, name, labelText = "", value] of text.matchAll(/^\w+:(\w+)\{(.*)\} (\S+)$/gm)) {
    const labels = new Map([...labelText.matchAll(/(\w+)="((?:[^"\\]|\\.)*)"/g)].map(([, key, text]) => [key, text]));
    const status = Number(labels.get("status"));
    if (status >= 400) scrape[status < 500 ? "refused" : "failed"] += Number(value);
    const key = `${labels.get("engine")} ${name}`;
    scrape.values.set(key, (scrape.values.get(key) ?? 0) + Number(value));
  }
  return scrape;
}

/** Reads the metrics while the page is in view. `onReturn` hears that a server which had gone is back. */
export function useHistory(onReturn: () => void): History {
  const [history, setHistory] = useState<History>({ scrapes: [] });
  useEffect(() => {
    let scrapes: Scrape[] = [];
    let wasGone = false;
    let polling = false;
    const poll = async () => {
      if (polling || document.hidden) return;
      polling = true;
      try {
        const text = await (await request("metrics", undefined, AbortSignal.timeout(TIMEOUT_MILLISECONDS))).text();
        const now = performance.now() / 1000;
        scrapes = [...scrapes.filter(({ seconds }) => seconds > now - WINDOW_SECONDS), parseScrape(text, now)];
        setHistory({ scrapes });
        // It may have other models now, or another key.
        if (wasGone) onReturn();
        wasGone = false;
      } catch (error) {
        wasGone = !(error instanceof ApiError) || error.status === UNREACHABLE || error.status >= 500;
        setHistory({ scrapes, failure: messageOf(error) });
      }
      polling = false;
    };
    poll();
    const timer = setInterval(poll, POLL_MILLISECONDS);
    return () => clearInterval(timer);
  }, [onReturn]);
  return history;
}

/** What happened to one model between two scrapes. A figure is NaN where there is nothing to measure. */
export class Interval {
  constructor(
    private readonly from: Scrape,
    readonly to: Scrape,
    private readonly engines: number[],
  ) {}

  /** Summed over its replicas. */
  gauge(name: string, scrape = this.to): number {
    return this.engines.reduce((sum, engine) => sum + (scrape.values.get(`${engine} ${name}`) ?? Number.NaN), 0);
  }

  meanGauge(name: string): number {
    return this.gauge(name) / this.engines.length;
  }

  /** Counters fall only when the server starts again. */
  private rateOf(before: number, after: number): number {
    return after < before ? Number.NaN : (after - before) / (this.to.seconds - this.from.seconds);
  }

  rate(name: string): number {
    return this.rateOf(this.gauge(name, this.from), this.gauge(name));
  }

  errorRate(kind: "refused" | "failed"): number {
    return this.rateOf(this.from[kind], this.to[kind]);
  }

  ratio(part: string, whole: string): number {
    return this.rate(whole) > 0 ? this.rate(part) / this.rate(whole) : Number.NaN;
  }

  mean(histogram: string): number {
    return this.ratio(`${histogram}_sum`, `${histogram}_count`);
  }
}

export function intervalsOf(scrapes: Scrape[], firstEngine: number, replicas: number): Interval[] {
  const engines = Array.from({ length: replicas }, (_, replica) => firstEngine + replica);
  return scrapes.flatMap((scrape, place) => {
    const before = scrapes[place - 1];
    return before ? [new Interval(before, scrape, engines)] : [];
  });
}
