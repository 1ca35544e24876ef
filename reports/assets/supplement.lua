-- For Word. Quarto puts each figure or table inside a table of one cell, where a caption can be separated from what it
-- describes and a long table's heading does not repeat. This takes them out, and gives them reference.docx's styles.

if FORMAT ~= "docx" then
  return {}
end

local MAX_UNBROKEN_ROWS = 14 -- rows
local CHARACTERS_PER_LINE, PADDING = 100, 4

local function make_styled_paragraph(style, inlines)
  return pandoc.Div({ pandoc.Para(inlines) }, { ["custom-style"] = style })
end

local function style_cells(rows, style)
  for _, row in ipairs(rows) do
    for _, cell in ipairs(row.cells) do
      cell.contents = cell.contents:walk({ Plain = function(text) return make_styled_paragraph(style, text.content) end })
    end
  end
end

local function remove_quarto_style(inlines)
  return inlines:filter(function(inline) return not (inline.t == "RawInline" and inline.text:find("<w:pPr>")) end)
end

local function restyle_float(float)
  local is_table = float.identifier:find("^tbl%-")
  float.content = float.content:map(function(block)
    if block.t ~= "Para" and block.t ~= "Plain" then
      return block
    end
    local caption = remove_quarto_style(block.content)
    if #caption == #block.content then
      return make_styled_paragraph("Captioned Figure", block.content)
    end
    return make_styled_paragraph(is_table and "Table Caption" or "Image Caption", caption)
  end)
  return float
end

local function find_float(wrapper)
  local rows = wrapper.bodies[1] and wrapper.bodies[1].body or {}
  local only = #rows == 1 and #rows[1].cells == 1 and rows[1].cells[1].contents[1]
  return only and only.t == "Div" and (only.identifier:find("^fig%-") or only.identifier:find("^tbl%-")) and only
end

-- Pandoc gives a narrow table no widths. LibreOffice then spreads it, and a number lies beside the next column's name.
local function fit_columns(tbl)
  local widths, total = {}, 0
  for column, spec in ipairs(tbl.colspecs) do
    if spec[2] then
      return
    end
    widths[column] = 0
  end
  for _, row in ipairs(tbl.head.rows .. tbl.bodies[1].body) do
    for column, cell in ipairs(row.cells) do
      widths[column] = math.max(widths[column], utf8.len(pandoc.utils.stringify(cell.contents)) + PADDING)
    end
  end
  for _, count in ipairs(widths) do
    total = total + count
  end
  tbl.colspecs = tbl.colspecs:map(function(spec, column)
    return { spec[1], widths[column] / math.max(total, CHARACTERS_PER_LINE) }
  end)
end

function Table(tbl)
  local float = find_float(tbl)
  if float then
    return restyle_float(float)
  end
  if tbl.bodies[1] then
    fit_columns(tbl)
  end
  style_cells(tbl.head.rows, "Table Heading")
  for _, body in ipairs(tbl.bodies) do
    for index, row in ipairs(body.body) do
      local stays_with_next = #body.body <= MAX_UNBROKEN_ROWS and index < #body.body
      style_cells({ row }, stays_with_next and "Table Text Kept" or "Table Text")
    end
  end
  return tbl
end

-- Quarto separates two tables with a blank paragraph, which a caption now does.
function Blocks(blocks)
  for index = #blocks - 1, 2, -1 do
    local following = blocks[index + 1]
    local is_float = following.t == "Div" and (following.identifier:find("^fig%-") or following.identifier:find("^tbl%-"))
    if is_float and blocks[index].t == "Para" and pandoc.utils.stringify(blocks[index]):find("^[ \u{a0}]+$") then
      blocks:remove(index)
    end
  end
  return blocks
end
