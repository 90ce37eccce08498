// Replaces a view's content without disturbing the person who is using it.

const pressed = new WeakSet(); // the roots in which a button of the mouse is down
const waiting = new WeakMap(); // by root: what to draw once it is up

// A click is lost if its element goes between the press and the release, as when the press ends a rename.
export function holdDuringClicks(root) {
  const press = () => {
    pressed.add(root);
    const listening = new AbortController();
    const release = () => {
      listening.abort();
      pressed.delete(root);
      setTimeout(() => waiting.has(root) && redraw(root, waiting.get(root))); // after the click, which follows at once
    };
    for (const type of ["pointerup", "pointercancel"]) window.addEventListener(type, release, { capture: true, signal: listening.signal });
  };
  root.addEventListener("pointerdown", press, true);
}

// `content` makes the one child. The scroll position stays, and so does the field that is being typed in.
export function redraw(root, content) {
  if (pressed.has(root)) return void waiting.set(root, content);
  waiting.delete(root);
  const { scrollTop } = root;
  const typing = root.contains(document.activeElement) && document.activeElement.dataset.field ? document.activeElement : null;
  if (typing) typing.dataset.replaced = "true"; // taking it away would count as the end of the edit
  root.replaceChildren(content());
  root.scrollTop = scrollTop;
  const successor = typing && [...root.querySelectorAll("input")].find((input) => input.dataset.field === typing.dataset.field);
  if (!successor) return;
  successor.value = typing.value;
  successor.focus({ preventScroll: true });
  successor.setSelectionRange(typing.selectionStart, typing.selectionEnd);
}
