package emit

import (
	"fmt"
	"slices"

	"github.com/sherd-ml/sherd/internal/loop"
)

// span is the points that a thread works on together: depth chunks of width columns. In C, its values are arrays
// over [n][j], its chunks start at the columns <name>_at[n], and <name>_in[n] says which lie inside the row.
// A chunk outside is moved inside, so that loads need no branch; its results are dropped.
type span struct {
	name         string
	depth, width int
	known        []bool // the instructions whose values it holds
}

func (g *generator) bodySpan(first string) *span {
	s := &span{"b", g.depth, g.width, make([]bool, len(g.Instrs))}
	if g.down {
		g.line("C b_at[%d]; bool b_in[%[1]d];", s.depth)
		g.line("UNROLL(n, %d) b_at[n] = %s * %d, b_in[n] = true;", s.depth, first, s.width)
		return s
	}
	inside := "chunk < chunks"
	if g.shape == streamed && g.depth == 1 || g.shape != streamed && !g.peeled && g.tiles*g.lanes*g.depth*g.width == g.Cols {
		inside = "true"
	}
	g.line("C b_at[%d]; bool b_in[%[1]d];", s.depth)
	g.line("UNROLL(n, %d) {", s.depth)
	g.line("C chunk = %s + n * (C)%d;", first, g.lanes)
	g.line("b_in[n] = %s;", inside)
	g.line("b_at[n] = head + (b_in[n] ? chunk : 0) * %d;", s.width)
	g.line("}")
	return s
}

func (g *generator) edgeSpan() *span {
	g.line("const bool e_in[1] = {t < edge};")
	g.line("const C e_at[1] = {t >= edge ? 0 : t < head ? t : t + chunks * %d};", g.width)
	return &span{"e", 1, 1, make([]bool, len(g.Instrs))}
}

// value names an instruction's value at point [n][j] of a span.
func (g *generator) value(i int, s *span) string {
	if s == nil || !g.facts[i].ByCol {
		return fmt.Sprint("v", i)
	}
	return fmt.Sprintf("%s%d[n][j]", s.name, i)
}

// pass writes one pass over a span. Every fetch that a store could overwrite comes before the first store.
func (g *generator) pass(s *span, pass int) {
	needed := g.needed(pass, s.known)
	for i, in := range g.Instrs {
		ahead := g.shape == resident && g.isEarly(i) && g.facts[i].Pass <= pass && !s.known[i]
		if !ahead && !slices.Contains(needed, i) {
			continue
		}
		s.known[i] = true
		g.line("%s %s%d[%d][%d];", valueType(in.DType), s.name, i, s.depth, s.width)
		if g.isEarly(i) || g.down && g.isFetch(i) {
			g.line("UNROLL(n, %d) %s", s.depth, g.fetch(i, s))
		}
	}
	g.line("UNROLL(n, %d) {", s.depth)
	for _, i := range needed {
		if g.isFetch(i) && !g.isEarly(i) && !g.down {
			g.line("%s", g.fetch(i, s))
		}
	}
	g.line("UNROLL(j, %d) {", s.width)
	for _, i := range needed {
		if !g.isFetch(i) {
			g.line("%s = %s;", g.value(i, s), g.expression(i, s))
		}
	}
	g.line("}")
	g.line("if (%s_in[n]) {", s.name)
	for _, i := range g.reductions(pass) {
		in := g.Instrs[i]
		g.line("UNROLL(j, %d) v%d = %s::of(v%[2]d, %[4]s);", s.width, i, combiner(in.Op), g.value(in.In[0], s))
	}
	if pass == g.lastPass {
		g.stores(s)
	}
	g.line("}")
	g.line("}")
}

// columnOffset is the offset of point [n][j] from an argument's row.
func (g *generator) columnOffset(arg int, s *span) string {
	stride := g.Args[arg].Col
	switch {
	case s == nil || stride == 0:
		return "0"
	case abs(stride)*g.Cols > narrowLimit:
		return fmt.Sprintf("(i64)(%s_at[n] + j) * %d", s.name, stride)
	}
	return fmt.Sprintf("%s_at[n] * %d + j * %[2]d", s.name, stride)
}

// chunkOffset is the offset of chunk n from an argument's row, where that is a vector.
func (g *generator) chunkOffset(arg int) string {
	if g.down {
		return fmt.Sprint("b_at[n] + n * ", g.Args[arg].Rows[len(g.Rows)-1])
	}
	return "b_at[n]"
}

// rowPointer is where a Load or a Gather finds its first column.
func (g *generator) rowPointer(i int, s *span) string {
	in := g.Instrs[i]
	if in.Kind == loop.Gather {
		return fmt.Sprintf("p%d + (i64)%s * %d", in.Arg, g.value(in.In[0], s), in.Step)
	}
	return fmt.Sprint("p", in.Arg)
}

// fetch returns the statement that loads chunk n.
func (g *generator) fetch(i int, s *span) string {
	in := g.Instrs[i]
	if s.width == 1 || !g.isVector(g.Args[in.Arg], in.Step) {
		return fmt.Sprintf("UNROLL(j, %d) %s = get(%s + %s);", s.width, g.value(i, s), g.rowPointer(i, s), g.columnOffset(in.Arg, s))
	}
	from := g.rowPointer(i, s) + " + " + g.chunkOffset(in.Arg)
	if slices.Contains(g.stash, i) {
		stashed := fmt.Sprintf("load(b%d[n], stash%[1]d + (b_at[n] - head));", i)
		if g.stashChunks == g.Cols/g.width {
			return stashed
		}
		return fmt.Sprintf("{ if (first < %d) %s else load(b%d[n], %s); }", g.stashChunks, stashed, i, from)
	}
	if place := slices.Index(g.fetched, i); place >= 0 {
		return fmt.Sprintf("UNROLL(j, 8) b%d[n][j] = element(p%d, &fetched.of[%d][n].x, j);", i, in.Arg, place)
	}
	return fmt.Sprintf("load<%v>(b%d[n], %s);", g.isPassingLoad(in), i, from)
}

// stores writes chunk n of the element stores, and accumulates it for the column stores.
func (g *generator) stores(s *span) {
	for i, store := range g.Stores {
		value := g.value(store.Value, s)
		switch {
		case store.Kind == loop.Row:
		case store.Kind == loop.Scatter:
			g.line("float terms[%d];", s.width)
			g.line("UNROLL(j, %d) terms[j] = %s;", s.width, value)
			g.line("UNROLL(j, 1) add_to(p%d + (i64)%s * %d + %s, terms);", store.Arg, g.value(store.Index, s), store.Step, g.columnOffset(store.Arg, s))
		case store.Kind == loop.Column && g.shape == streamed:
			// The columns outnumber the registers, so each thread keeps its own in the result.
			g.line("UNROLL(j, %d) {", s.width)
			g.line("auto* sum = sums%d + b_at[n] + j;", i)
			g.line("put(sum, row == top ? %s : %s::of(get(sum), %[1]s));", value, combiner(store.Op))
			g.line("}")
		case store.Kind == loop.Column:
			cType, _ := g.columnType(store)
			g.line("UNROLL(j, %d) column%d[n][j] = %s::of<%s>(column%[2]d[n][j], %[5]s);", s.width, i, combiner(store.Op), cType, value)
		case s.width > 1 && g.isVector(g.Args[store.Arg], 0):
			g.line("%s out%d[%d];", valueType(g.Args[store.Arg].DType), i, s.width)
			g.line("UNROLL(j, %d) out%d[j] = %s;", s.width, i, value)
			g.line("store<%v>(p%d + %s, out%d);", g.isPassingStore(store.Arg), store.Arg, g.chunkOffset(store.Arg), i)
		default:
			g.line("UNROLL(j, %d) put(p%d + %s, %s);", s.width, store.Arg, g.columnOffset(store.Arg, s), value)
		}
	}
}
