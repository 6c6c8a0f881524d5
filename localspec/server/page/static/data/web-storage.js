// Small versioned objects in "localStorage" or "sessionStorage". A browser may refuse even to name those.

const VERSION = 1;

function stored(area, name) {
  try {
    return JSON.parse(window[area].getItem(`localspec.${name}`));
  } catch {
    return null;
  }
}

export function read(area, name) {
  const found = stored(area, name);
  return found?.version === VERSION ? found : {};
}

/** Returns whether it was kept. What a newer page wrote is left alone. */
export function write(area, name, fields) {
  if (stored(area, name)?.version > VERSION) return false;
  try {
    if (fields) window[area].setItem(`localspec.${name}`, JSON.stringify({...fields, version: VERSION}));
    else window[area].removeItem(`localspec.${name}`);
    return true;
  } catch {
    return false;
  }
}
