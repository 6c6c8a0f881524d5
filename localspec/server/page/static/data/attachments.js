// Reads the files that the user attaches to a message.

export const MAX_ATTACHMENTS = 16;
const MAX_TEXT_BYTES = 2_000_000;
const MAX_IMAGE_BYTES = 50_000_000;
// Every request carries all of the conversation's images, so each is made small.
const MAX_SIDE = 1600;
const MAX_PNG_LENGTH = 700_000;

/** Gives {name, image} or {name, text}, or throws with words for the user. */
export async function readAttachment(file, seesImages) {
  const name = file.name || "Pasted image";
  const isImage = file.type.startsWith("image/") && file.type !== "image/svg+xml";
  const limit = isImage ? MAX_IMAGE_BYTES : MAX_TEXT_BYTES;
  if (isImage && !seesImages) throw new Error(`${name} is an image, and this model cannot see. Use a vision model.`);
  if (file.size > limit) throw new Error(`${name} is over the limit of ${limit / 1e6} MB. Attach a smaller file.`);
  if (isImage) return {name, image: await readImage(file, name)};
  const text = await readText(file);
  if (!text) throw new Error(`${name} is empty. Check that it was saved.`);
  if (/[\0\ufffd]/.test(text) || text.startsWith("%PDF-")) {
    throw new Error(`${name} is neither an image nor text in UTF-8. Save it as one of those.`);
  }
  return {name, text: text.replace(/\r\n?/g, "\n")};
}

/** Unlike `file.text()`, it follows a byte order mark. */
export function readText(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read. Check that it is not a folder.`));
    reader.readAsText(file);
  });
}

/** Drawing it also turns it upright and drops its metadata. */
async function readImage(file, name) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`This browser cannot read the image ${name}. Save it as PNG or JPEG.`);
  });
  const scale = Math.min(1, MAX_SIDE / Math.max(bitmap.width, bitmap.height));
  const canvas = document.createElement("canvas");
  canvas.width = Math.max(1, Math.round(bitmap.width * scale));
  canvas.height = Math.max(1, Math.round(bitmap.height * scale));
  const context = canvas.getContext("2d");
  context.fillStyle = "white";
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  bitmap.close();
  const png = canvas.toDataURL("image/png");
  return png.length <= MAX_PNG_LENGTH ? png : canvas.toDataURL("image/jpeg", 0.88);
}
