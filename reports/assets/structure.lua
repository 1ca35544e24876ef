-- Runs first. Arranges what rankpick's Page showed, one cell output at a time, into figures, tables and groups.

local IS_HTML = quarto.doc.is_format("html")
local SECTION_CLASSES = { folded = true, ["screen-only"] = true, ["paper-only"] = true }
local MAX_WIDTH_PIXELS, MAX_UNBROKEN_ROWS = 600, 12
local table_keys = pandoc.List()

local function has_class(block, class)
  return block.t == "Div" and block.classes:includes(class)
end

-- Pandoc drops the prefix from some attributes.
local function get_data(div, key)
  return div.attributes[key] or div.attributes["data-" .. key] or ""
end

local function is_hidden(element)
  return element.classes:includes("notebook-only") or element.classes:includes(IS_HTML and "paper-only" or "screen-only")
end

local function contains_markers(block)
  return has_class(block, "cell-output") and #block.content > 0 and block.content[1].t == "Div"
    and not block.content[1].classes:includes("ansi-escaped-output")
end

-- Page has put the cell's label and filled caption on its figure or table, so the cell gives up its own.
local function unwrap_cell(cell)
  if not has_class(cell, "cell") then
    return nil
  end
  local blocks, has_inner_label = pandoc.Blocks({}), false
  for _, output in ipairs(cell.content) do
    local is_markdown = has_class(output, "cell-output-markdown")
    blocks:extend((is_markdown or contains_markers(output)) and output.content or { output })
  end
  for _, block in ipairs(blocks) do
    has_inner_label = has_inner_label or has_class(block, "figure-caption") or has_class(block, "captioned-table")
  end
  if has_inner_label then
    if cell.identifier:find("^fig%-") and blocks[#blocks].t == "Para" then
      blocks:remove()
    end
    return blocks
  end
  local is_plain = not cell.identifier:find("^%l%l%l%-") and #cell.classes == 1
  for key in pairs(cell.attributes) do
    is_plain = is_plain and not key:find("^layout") and not key:find("cap$")
  end
  return is_plain and blocks or nil
end

-- A Markdown heading's class applies to its whole section.
local function nest_sections(blocks)
  local result, open = pandoc.Blocks({}), {}
  for _, block in ipairs(blocks) do
    local opening = has_class(block, "screen-only") and block.content[1] or block -- `page.screen_only()` may start a section
    while opening.t == "Header" and #open > 0 and open[#open].level >= opening.level do
      table.remove(open)
    end
    local target = #open > 0 and open[#open].div.content or result
    if block.t == "Header" and block.classes:find_if(function(class) return SECTION_CLASSES[class] end) then
      local div = pandoc.Div({ block }, { class = "group " .. table.concat(block.classes, " ") })
      target:insert(div)
      table.insert(open, { level = block.level, div = div })
    else
      target:insert(block)
    end
  end
  return result
end

local function make_figure(output, marker)
  local image
  output:walk({ Image = function(element) image = element end })
  local file = "figures/" .. get_data(marker, "file")
  local description = get_data(marker, "description")
  image.src = file .. (quarto.doc.is_format("docx") and ".png" or ".svg")
  image.identifier, image.caption = "", {}
  image.attributes["fig-alt"] = IS_HTML and description ~= "" and description or nil
  local content = pandoc.Blocks({ pandoc.Para({ image }) }) .. marker.content
  local float = pandoc.Div(content, { id = "fig-" .. get_data(marker, "key") })
  return pandoc.Div({ float }, { class = "captioned-figure", ["data-file"] = get_data(marker, "file") })
end

local function make_table(marker)
  local caption = marker.content:remove(1).content
  local content = marker.content
  if IS_HTML then -- as one raw node, which Quarto's filters need not traverse
    local html = pandoc.write(pandoc.Pandoc(content), "html", { wrap_text = "none" }):gsub("{", "&#123;")
    content = pandoc.Blocks({ pandoc.RawBlock("html", (html:gsub("<table", '%0 data-quarto-disable-processing="true"', 1))) })
  end
  local float = pandoc.Div(content .. caption, { id = "tbl-" .. get_data(marker, "key") })
  return pandoc.Div({ float }, { class = "captioned-table", ["data-key"] = get_data(marker, "key"), ["data-note"] = get_data(marker, "note") })
end

local function assemble_page(blocks)
  local levels, starts = { pandoc.Blocks({}) }, {}
  for _, block in ipairs(blocks) do
    local current = levels[#levels]
    if has_class(block, "group-start") then
      table.insert(starts, block)
      table.insert(levels, block.content)
    elseif has_class(block, "group-end") then
      local start, content = table.remove(starts), table.remove(levels)
      if get_data(start, "key") ~= "" then
        content[1].identifier = get_data(start, "key")
      end
      levels[#levels]:insert(pandoc.Div(nest_sections(content), { class = "group " .. get_data(start, "group") }))
    elseif has_class(block, "figure-caption") then
      current:insert(make_figure(current:remove(), block))
    elseif has_class(block, "captioned-table") then
      current:insert(make_table(block))
    else
      current:insert(block)
    end
  end
  return levels[1]
end

-- So that Figure S3 is the same figure in every format.
local function remove_number(div)
  if div.identifier:find("^fig%-") or div.identifier:find("^tbl%-") then
    local is_table = div.identifier:find("^tbl%-")
    if #div.content > 1 then
      local caption = pandoc.Div({ div.content:remove() }, { class = "caption" })
      div.content:insert(is_table and 1 or #div.content + 1, caption)
    end
    div.identifier = ""
    return div
  end
end

local function wrap_in_typst(call, blocks)
  return pandoc.Blocks({ pandoc.RawBlock("typst", call .. "[") }) .. blocks .. { pandoc.RawBlock("typst", "]") }
end

-- A card's opening stays with its figure, and a short table stays whole (in Word, by supplement.lua).
local function format_for_print(div)
  local content, rows = div.content, 0
  local opening = pandoc.Blocks({}) -- the paragraphs between a card's heading and its first other block
  while has_class(div, "card") and #content > 2 and content[2].t == "Para" do
    opening:insert(content:remove(2))
  end
  if FORMAT == "docx" and #opening > 0 then
    content:insert(2, pandoc.Div(opening, { ["custom-style"] = "Card Opening" }))
    return content
  elseif #opening > 0 then
    opening:insert(1, content:remove(1))
    return (FORMAT == "typst" and wrap_in_typst("#with-next", opening) or opening) .. content
  elseif FORMAT == "typst" and has_class(div, "captioned-table") then
    div:walk({ Table = function(element) rows = #element.bodies[1].body end })
    return rows <= MAX_UNBROKEN_ROWS and wrap_in_typst("#block(breakable: false, width: 100%)", content) or content
  end
  return content
end

local function apply_format(div)
  if is_hidden(div) then
    return {}
  elseif has_class(div, "screen-only") then
    return div:walk({ Div = remove_number })
  elseif not IS_HTML and has_class(div, "verdict") then
    return div.content:walk({ BlockQuote = function(quote) return quote.content end })
  elseif not IS_HTML and (has_class(div, "group") or has_class(div, "captioned-table") or has_class(div, "captioned-figure")) then
    return format_for_print(div)
  end
end

-- A cell's picture has its width in pixels, which may be more than the page has.
local function limit_width(image)
  if (tonumber(image.attributes.width or "") or 0) > MAX_WIDTH_PIXELS then
    image.attributes.width, image.attributes.height = FORMAT == "docx" and MAX_WIDTH_PIXELS .. "px" or "100%", nil
    return image
  end
end

-- Quarto's filters traverse every node many times, so one Str for each run of words halves their time.
-- A list with a brace is unchanged, because Quarto parses attributes such as {#eq-a} word by word.
local function merge_words(inlines)
  local merged, words = pandoc.Inlines({}), {}
  for index, inline in ipairs(inlines) do
    local is_space = inline.t == "Space" or inline.t == "SoftBreak"
    if inline.t == "Str" then
      if inline.text:find("{", 1, true) then
        return nil
      end
      table.insert(words, inline.text)
    elseif is_space and #words > 0 and index < #inlines and inlines[index + 1].t == "Str" then
      table.insert(words, " ")
    else
      merged:extend(#words > 0 and { pandoc.Str(table.concat(words)), inline } or { inline })
      words = {}
    end
  end
  return #words > 0 and merged .. { pandoc.Str(table.concat(words)) } or merged
end

local function read_file(path)
  local file = assert(io.open(path, "rb"))
  local text = file:read("a")
  file:close()
  return text
end

-- Scripts go in by name, so that Pandoc embeds them without parsing them. A text file is a licence.
local function make_script_tags(meta)
  local tags = pandoc.List()
  for _, key in ipairs(table_keys) do
    tags:insert('<script src=".report/tables/' .. key .. '.js"></script>')
  end
  for _, entry in ipairs(meta.scripts or {}) do
    local path = pandoc.utils.stringify(entry)
    tags:insert(path:find("%.txt$") and "<!--\n" .. read_file(path) .. "-->" or '<script src="' .. path .. '"></script>')
  end
  return table.concat(tags, "\n")
end

local function record_table_key(div)
  local key = get_data(div, "key")
  if (has_class(div, "captioned-table") or has_class(div, "searchable")) and not table_keys:includes(key) then
    table_keys:insert(key)
  end
end

-- Numbers figures and tables S1, S2, ... Quarto takes a list of labels, but its YAML schema does not.
-- Every later filter traverses the list, so it has only one label for each element that could be numbered.
local function make_supplement_labels(blocks)
  local labels = pandoc.Inlines({ pandoc.Str("S1") })
  local function add_label()
    labels:insert(pandoc.Str("S" .. #labels + 1))
  end
  blocks:walk({
    Div = function(div) return div.identifier ~= "" and add_label() or nil end,
    Image = add_label,
    Table = add_label,
    Math = add_label,
    CodeBlock = add_label,
  })
  return labels
end

function Pandoc(document)
  local blocks = pandoc.Blocks({})
  for _, block in ipairs(document.blocks) do
    blocks:extend(unwrap_cell(block) or { block })
  end
  document.blocks = nest_sections(assemble_page(blocks)):walk({
    Div = apply_format,
    Span = function(span) return is_hidden(span) and {} or nil end,
    Image = limit_width,
  })
  document.blocks = document.blocks:walk({ Div = record_table_key, Inlines = merge_words })
  if IS_HTML then
    quarto.doc.include_text("after-body", make_script_tags(document.meta))
  end
  document.meta.crossref = document.meta.crossref or {}
  document.meta.crossref.labels = document.meta.crossref.labels or make_supplement_labels(document.blocks)
  return document
end
