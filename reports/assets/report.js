// Behaviour of the HTML report: collapsible sections, downloads and searchable tables. User text is only set as text.
(() => {
  "use strict";

  const MAX_LISTED_TERMS = 20;
  const runName = document.querySelector(".run-name")?.dataset.name;

  function createElement(tag, properties = {}, ...children) {
    const element = Object.assign(document.createElement(tag), properties);
    element.append(...children);
    return element;
  }

  const createToolbar = (...children) => createElement("div", { className: "downloads" }, ...children);
  const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

  // Collapsible sections

  function makeCollapsible(section) {
    const [heading, ...content] = section.children;
    section.append(createElement("details", {}, createElement("summary", {}, heading), ...content));
  }

  function findHashTarget() {
    const id = location.hash.slice(1);
    try {
      return document.getElementById(id) ?? document.getElementById(decodeURIComponent(id));
    } catch {
      return null; // a malformed percent escape, as in #100%
    }
  }

  function revealHashTarget() {
    const target = findHashTarget();
    if (!target) return;
    if (target.matches(".group.folded")) target.querySelector("details").open = true;
    for (let node = target.closest("details"); node; node = node.parentElement.closest("details")) node.open = true;
    target.scrollIntoView();
  }

  function expandUntilPrinted() {
    const collapsed = document.querySelectorAll("details:not([open])");
    collapsed.forEach((details) => (details.open = true));
    addEventListener("afterprint", () => collapsed.forEach((details) => (details.open = false)), { once: true });
  }

  // Copying the Methods

  function selectSection(heading) {
    let last = heading;
    while (last.nextElementSibling && !last.nextElementSibling.matches("h2, :has(h2)")) last = last.nextElementSibling;
    const range = new Range();
    range.setStartAfter(heading);
    range.setEndAfter(last);
    getSelection().removeAllRanges();
    getSelection().addRange(range);
    return range;
  }

  function extractPortableContent(range) {
    const copy = createElement("div", {}, range.cloneContents());
    copy.querySelectorAll(".downloads, .screen-only, annotation").forEach((element) => element.remove());
    copy.querySelectorAll("a:not([href^='http'])").forEach((link) => link.replaceWith(...link.childNodes));
    const blocks = [...copy.querySelectorAll("h3, h4, p, li:not(:has(p)), tr")];
    const text = blocks.map((block) => block.textContent.replace(/\s+/g, " ").trim()).join("\n\n");
    return { "text/plain": text, "text/html": copy.innerHTML };
  }

  function addCopyButton(heading) {
    const button = createElement("button", { type: "button", className: "copy" }, "Copy the Methods");
    button.onclick = () => {
      const content = extractPortableContent(selectSection(heading));
      const writeClipboard = (event) => {
        for (const item of Object.entries(content)) event.clipboardData.setData(...item);
        event.preventDefault();
      };
      // Unlike navigator.clipboard, execCommand also works on a page served over plain HTTP.
      addEventListener("copy", writeClipboard);
      const isCopied = document.execCommand("copy");
      removeEventListener("copy", writeClipboard);
      if (isCopied) getSelection().removeAllRanges();
      button.textContent = isCopied ? "Copied" : "Selected: copy it with the keyboard";
    };
    heading.after(createToolbar(button));
  }

  // Downloads

  function createDownloadButton(name, extension, createBlob) {
    const onclick = async () => {
      const href = URL.createObjectURL(await createBlob());
      createElement("a", { href, download: `${runName ? `${runName}_` : ""}${name}.${extension}` }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60000);
    };
    const label = extension.toUpperCase();
    return createElement("button", { type: "button", title: `Download as ${label}`, onclick }, label);
  }

  function createPngBlob(image) {
    const scale = 300 / 96; // 300 dpi
    const [width, height] = [image.naturalWidth, image.naturalHeight].map((length) => Math.round(length * scale));
    const canvas = createElement("canvas", { width, height });
    canvas.getContext("2d").drawImage(image, 0, 0, width, height);
    return new Promise((resolve) => canvas.toBlob(resolve, "image/png"));
  }

  // On a phone, labels are too small to read. An enlarged figure scrolls within its frame, and a hint says so.
  function createEnlargeButton(image) {
    const frame = createElement("span", { className: "picture" });
    const hint = createElement("span", { className: "scroll-hint" }, "← Scroll sideways for the whole figure →");
    image.replaceWith(frame, hint);
    frame.append(image);
    const button = createElement("button", { type: "button", className: "enlarge" }, "Enlarge");
    button.onclick = () => (button.textContent = frame.classList.toggle("enlarged") ? "Shrink" : "Enlarge");
    return button;
  }

  function addFigureToolbar(figure) {
    const image = figure.querySelector("img");
    const name = figure.dataset.file;
    image.alt ||= figure.querySelector("figcaption, .caption")?.textContent.trim() || name;
    const svgButton = createDownloadButton(name, "svg", async () => (await fetch(image.src)).blob()); // a data: URL
    const pngButton = createDownloadButton(name, "png", () => createPngBlob(image));
    figure.append(createToolbar(svgButton, pngButton, createEnlargeButton(image)));
  }

  // Tables, as rankpick/report/tables.py encodes them

  const tableCache = new Map();

  function loadTable(key) {
    if (!tableCache.has(key)) {
      const text = atob(window.rankpickTables[key]);
      const bytes = new Uint8Array(text.length).map((_, index) => text.charCodeAt(index));
      const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
      tableCache.set(key, new Response(stream).json());
    }
    return tableCache.get(key);
  }

  const listRows = (table) => new Uint32Array(table.columns[0].values.length).map((_, row) => row);
  const getValue = (column, row) => (column.levels ? column.levels[column.values[row]] : column.values[row]);

  function createCsvBlob(table, rows) {
    const getField = (column, row) => column.csv?.[column.values[row]] ?? getValue(column, row) ?? "";
    const lines = Array.from(rows, (row) => table.columns.map((column) => getField(column, row)).join(",") + "\n");
    return new Blob(["\ufeff", table.header, lines.join("")], { type: "text/csv" }); // Excel needs the BOM for UTF-8
  }

  function addTableToolbar(container) {
    const { key, note } = container.dataset;
    const createBlob = async () => loadTable(key).then((table) => createCsvBlob(table, listRows(table)));
    const noteElement = createElement("span", { className: "download-note" }, note ?? "");
    container.append(createToolbar(createDownloadButton(key, "csv", createBlob), noteElement));
  }

  const indexByLowerCase = (labels) => new Map(labels.map((label) => [label.toLowerCase(), label]));

  function getSearchIndex(table) {
    const columns = table.columns.filter((column) => column.levels);
    table.searchIndex ??= {
      columns: columns.map(({ levels, values }) => ({ values, levels: levels.map((level) => level.toLowerCase()) })),
      levels: indexByLowerCase(columns.flatMap((column) => column.levels)),
      known: indexByLowerCase(table.known),
      filtered: indexByLowerCase(table.filtered),
    };
    return table.searchIndex;
  }

  // Commas, semicolons and spaces separate terms, unless they are part of a label.
  function splitQuery(query, { columns, known, filtered }) {
    const isLabel = (term) =>
      known.has(term) || filtered.has(term) || columns.some(({ levels }) => levels.some((level) => level.includes(term)));
    const split = (term, separator) => (isLabel(term.toLowerCase()) ? [term] : term.split(separator).filter(Boolean));
    return [...new Set(split(query, /\s*[,;]\s*/).flatMap((term) => split(term, /\s+/)))];
  }

  // One term also matches inside labels, with exact matches first: CD4 before CD40. A list matches only exactly.
  function findRows(index, rows, terms) {
    const keys = new Set(terms.map((term) => term.toLowerCase()));
    const [substring] = keys.size === 1 ? keys : [];
    const getScore = (level) => (keys.has(level) ? 2 : substring && level.includes(substring) ? 1 : 0);
    const scores = index.columns.map((column) => column.levels.map(getScore));
    const rowsByScore = [[], [], []];
    const matchedKeys = new Set();
    for (const row of rows) {
      let best = 0;
      index.columns.forEach(({ levels, values }, column) => {
        const score = scores[column][values[row]];
        if (score === 2) matchedKeys.add(levels[values[row]]);
        best = Math.max(best, score);
      });
      if (best) rowsByScore[best].push(row);
    }
    return { exact: rowsByScore[2], partial: rowsByScore[1], matchedKeys };
  }

  function describeSearch(index, terms, { exact, partial, matchedKeys }) {
    const [known, filtered, unknown] = [[], [], []];
    for (const term of terms) {
      const key = term.toLowerCase();
      const label = index.known.get(key) ?? index.levels.get(key);
      if (matchedKeys.has(key)) continue;
      if (label) known.push(label);
      else if (index.filtered.has(key)) filtered.push(index.filtered.get(key));
      else if (!partial.length) unknown.push(term);
    }
    const describe = (labels, predicate) => {
      const extraCount = labels.length - MAX_LISTED_TERMS;
      const subject = labels.slice(0, MAX_LISTED_TERMS).join(", ") + (extraCount > 0 ? ` and ${extraCount} more` : "");
      return labels.length ? `${subject} ${labels.length > 1 ? "are" : "is"} ${predicate}.` : "";
    };
    return [
      exact.length ? `${formatCount(exact.length, "row")} ${exact.length > 1 ? "match" : "matches"} exactly.` : "",
      describe(known, `in the data, but ${known.length > 1 ? "have" : "has"} no row in this table`),
      describe(filtered, `in the input, but ${filtered.length > 1 ? "were" : "was"} filtered out before fitting`),
      describe(unknown, index.known.size ? "not in the data" : "not in this table"),
    ].filter(Boolean).join(" ");
  }

  function sortRows(rows, column, sign) {
    if (column.levels && !column.ranks) {
      const { compare } = new Intl.Collator("en", { numeric: true });
      column.ranks = new Uint32Array(column.levels.length);
      const order = [...column.levels.keys()].sort((a, b) => compare(column.levels[a], column.levels[b]));
      order.forEach((code, rank) => (column.ranks[code] = rank));
    }
    const keys = Float64Array.from(column.values, (value) => sign * (column.ranks?.[value] ?? value ?? sign * Infinity));
    return [...rows].sort((a, b) => keys[a] - keys[b] || 0);
  }

  function formatValue(value) {
    if (value === null || value === "") return "–";
    if (typeof value !== "number") return value;
    const isRounded = Number.isInteger(value) || Math.abs(value) >= 1000;
    return (isRounded ? Math.round(value).toLocaleString("en") : value.toPrecision(3)).replaceAll("-", "−");
  }

  // A one-line input would replace the line breaks of a spreadsheet column with spaces.
  function pasteAsList(event) {
    const text = event.clipboardData.getData("text/plain").trim().replace(/\s*[\r\n\t]\s*/g, ", ");
    event.preventDefault();
    event.target.setRangeText(text, event.target.selectionStart, event.target.selectionEnd, "end");
    event.target.dispatchEvent(new Event("input"));
  }

  // DataTables requests one page at a time from `servePage`, so its cost does not depend on the row count.
  async function makeSearchable(container) {
    const table = await loadTable(container.dataset.key);
    const rowFilter = Object.entries(JSON.parse(container.dataset.where));
    let rows = listRows(table);
    for (const [heading, expected] of rowFilter) {
      const { levels, values } = table.columns.find((column) => column.heading === heading);
      const code = levels ? levels.indexOf(expected) : Number(expected);
      rows = rows.filter((row) => values[row] === code);
    }
    const columns = table.columns.filter((column) => !rowFilter.some(([heading]) => heading === column.heading));
    const searchNote = createElement("p", { className: "search-note", role: "status" });
    const downloadNote = createElement("span", { className: "download-note" });
    let selectedRows, lastRequestKey;

    function selectRows(query, order) {
      const sort = (subset) => (order ? sortRows(subset, columns[order.column], order.dir === "asc" ? 1 : -1) : subset);
      if (query) {
        const index = getSearchIndex(table);
        const terms = splitQuery(query, index);
        const matches = findRows(index, rows, terms);
        selectedRows = sort(matches.exact).concat(sort(matches.partial));
        searchNote.textContent = describeSearch(index, terms, matches);
      } else {
        selectedRows = sort(rows);
        searchNote.textContent = "";
      }
      const rowCount = formatCount(selectedRows.length, query ? "matching row" : "row");
      downloadNote.textContent = `The file has ${rowCount}.`;
    }

    function servePage(request, respond) {
      const selection = [request.search.value.trim(), request.order[0]];
      if (JSON.stringify(selection) !== lastRequestKey) selectRows(...selection);
      lastRequestKey = JSON.stringify(selection);
      const pageRows = Array.from(selectedRows.slice(request.start, request.start + request.length));
      const data = pageRows.map((row) => columns.map((column) => formatValue(getValue(column, row))));
      respond({ draw: request.draw, recordsTotal: rows.length, recordsFiltered: selectedRows.length, data });
    }

    const headings = columns.map((column) => createElement("th", {}, column.heading));
    const element = createElement("table", {}, createElement("thead", {}, createElement("tr", {}, ...headings)));
    const name = [container.dataset.key.replace(/^all-/, ""), ...rowFilter.flat()].join("_");
    const button = createDownloadButton(name, "csv", () => createCsvBlob(table, selectedRows));
    container.append(element, createToolbar(button, downloadNote));
    container.addEventListener("paste", pasteAsList);
    new DataTable(element, {
      serverSide: true,
      ajax: servePage,
      order: [],
      autoWidth: false,
      searchDelay: 100,
      columns: columns.map((column) => ({ render: DataTable.render.text(), className: column.levels ? "" : "number" })),
      layout: { topStart: "search", topEnd: searchNote, bottomStart: "info", bottomEnd: { paging: { buttons: 5 } } },
      language: {
        zeroRecords: "Nothing matches.",
        searchPlaceholder: "A name, or a list",
        entries: { _: "rows", 1: "row" },
      },
    });
  }

  for (const table of document.querySelectorAll("table")) {
    const scroller = createElement("div", { className: "scroller" });
    table.replaceWith(scroller);
    scroller.append(table);
  }
  document.querySelectorAll(".captioned-figure").forEach(addFigureToolbar);
  document.querySelectorAll(".captioned-table").forEach(addTableToolbar);
  document.querySelectorAll("h2#methods, #methods > h2").forEach(addCopyButton);
  document.querySelectorAll(".group.folded").forEach(makeCollapsible);
  document.querySelectorAll(".searchable").forEach(makeSearchable); // also collapsed ones, so that they can be printed
  addEventListener("beforeprint", expandUntilPrinted);
  addEventListener("hashchange", revealHashTarget);
  revealHashTarget();
})();
