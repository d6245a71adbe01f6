/** A browser may refuse storage altogether, or run out of it. Neither must break the page. */

export type Area = "localStorage" | "sessionStorage";

export function read(key: string, area: Area = "localStorage"): string | null {
  try {
    return window[area].getItem(key);
  } catch {
    return null;
  }
}

/** Null removes the entry. Says whether it worked. */
export function write(key: string, value: string | null, area: Area = "localStorage"): boolean {
  try {
    if (value === null) window[area].removeItem(key);
    else window[area].setItem(key, value);
    return true;
  } catch {
    return false;
  }
}

export function keys(): string[] {
  try {
    return Object.keys(localStorage);
  } catch {
    return [];
  }
}
