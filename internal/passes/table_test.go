package passes

import (
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/sherd-ml/sherd/internal/cpu"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/ref"
	"github.com/sherd-ml/sherd/internal/testing/sketch"
)

func TestPassesKeepTheOrderThatTheyGiveReasonsFor(t *testing.T) {
	done := map[string]bool{}
	for i, pass := range graphPasses {
		for earlier, reason := range pass.after {
			if !done[earlier] || reason == "" {
				t.Errorf("%s must come after %s: %s", pass.name, earlier, reason)
			}
		}
		if i > 0 && len(pass.after) == 0 {
			t.Errorf("%s gives no reason for its place", pass.name)
		}
		if !slices.ContainsFunc(passCases, func(c passCase) bool { return c.pass == pass.name }) {
			t.Errorf("%s has no test on a small graph", pass.name)
		}
		done[pass.name] = true
	}
	if !done[firstChosen] || !done[firstDropping] {
		t.Error("the search for a plan starts at a pass that does not exist")
	}
}

type passCase struct {
	pass, name string
	build      func(s *sketch.Sketch) []ir.Val
	want       string // the ops afterwards
	choose     func(g *ir.Graph, opts *Options)
}

func just(v ir.Val) []ir.Val { return []ir.Val{v} }

func halves(s *sketch.Sketch) ir.Val {
	return s.Add(s.Pad(s.Floats(2, 4), 0, 0, 2), s.Pad(s.Floats(2, 4), 0, 2, 0))
}

func scatteredInto(dtype ir.DType, rows int) func(s *sketch.Sketch) []ir.Val {
	return func(s *sketch.Sketch) []ir.Val {
		total, terms := s.Input(dtype, rows, 4), s.Input(dtype, 6, 4)
		return just(s.Add(total, s.Do(ir.ScatterAdd, s.Like(total, 0), s.Spread(s.Input(ir.Int32, 6, 1), terms), terms)))
	}
}

func logitsAnd(more func(s *sketch.Sketch, logits ir.Val) []ir.Val) func(s *sketch.Sketch) []ir.Val {
	return func(s *sketch.Sketch) []ir.Val {
		logits := s.Times(s.Floats(6, 4), s.Floats(4, 32))
		picked := s.With(ir.Gather, ir.Attrs{Axis: 1}, s.With(ir.Softmax, ir.Attrs{Flags: ir.Logarithm}, logits), s.Input(ir.Int32, 6, 1))
		return append(more(s, logits), picked)
	}
}

func twoChunks(_ *ir.Graph, opts *Options) { opts.choice.chunks = 2 }

func attention(s *sketch.Sketch) []ir.Val {
	x := s.Floats(1, 3, 1, 4)
	return just(s.Do(ir.Attention, x, x, x))
}

// gatheredLayers gathers the weights of three layers, each at its layer or all at the start.
func gatheredLayers(early bool) func(s *sketch.Sketch) []ir.Val {
	return func(s *sketch.Sketch) []ir.Val {
		x, shards := s.Floats(4, 4), []ir.Val{s.Floats(2, 4), s.Floats(2, 4), s.Floats(2, 4)}
		var weights []ir.Val
		for i := range shards {
			for len(weights) <= i || early && len(weights) < len(shards) {
				weights = append(weights, s.Among(ir.AllGather, ir.GatherParams, shards[len(weights)]))
			}
			x = s.Times(x, weights[i])
		}
		return just(x)
	}
}

func moved(s *sketch.Sketch, op ir.Op, x ir.Val) ir.Val {
	return s.With(op, ir.Attrs{Ranks: &ir.Ranks{Size: 2}, Flags: ir.Moves}, x)
}

func narrowProduct(s *sketch.Sketch, depth, columns int) ir.Val {
	return s.MatMul(s.Input(ir.BFloat16, 4, depth), s.Input(ir.BFloat16, depth, columns), false, ir.BFloat16)
}

func adapted(rank int, sum func(s *sketch.Sketch, deep, thin ir.Val) ir.Val) func(s *sketch.Sketch) []ir.Val {
	return func(s *sketch.Sketch) []ir.Val {
		return just(sum(s, narrowProduct(s, thinness, 4), narrowProduct(s, rank, 4)))
	}
}

// savedForProduct has a product of some rows read an activation in the backward pass, before an op that may read its source.
func savedForProduct(rows int, sourceIsRead bool) func(s *sketch.Sketch) []ir.Val {
	return func(s *sketch.Sketch) []ir.Val {
		x := s.Floats(thinness, thinness)
		source := s.Times(x, x)
		activation := s.Do(ir.Sin, source)
		y := s.Times(activation, x)
		s.Phase = ir.Gradient
		if !sourceIsRead {
			source = x
		}
		return []ir.Val{y, s.Times(s.Floats(rows, thinness), activation), s.Do(ir.Cos, source)}
	}
}

func thinProducts(count int, phase ir.Phase) func(s *sketch.Sketch) []ir.Val {
	return func(s *sketch.Sketch) []ir.Val {
		s.Phase = phase
		total := s.Floats(20, 24)
		for range count {
			total = s.Add(total, s.Times(s.Floats(20, 2), s.Floats(2, 24)))
		}
		return just(total)
	}
}

var passCases = []passCase{
	{"simplify", "shares equal nodes", func(s *sketch.Sketch) []ir.Val {
		x := s.Floats(4)
		s.Do(ir.Cos, x)
		return just(s.Mul(s.Do(ir.Sin, x), s.Scale(s.Do(ir.Sin, x), 1)))
	}, "sin mul", nil},
	{"simplify", "adds +0 but not -0", func(s *sketch.Sketch) []ir.Val {
		return just(s.Shift(s.Do(ir.Sin, s.Shift(s.Floats(4), math.Copysign(0, -1))), 0))
	}, "sin add", nil},
	{"simplify", "keeps a rounding", func(s *sketch.Sketch) []ir.Val {
		return just(s.Float(s.Cast(s.Float(s.Cast(s.Floats(4), ir.BFloat16)), ir.BFloat16)))
	}, "cast cast", nil},
	{"simplify", "slices through a concatenation", func(s *sketch.Sketch) []ir.Val {
		return just(s.Slice(s.Slice(s.Do(ir.Concat, s.Floats(4), s.Floats(4)), 0, 2, 8), 0, 3, 5))
	}, "slice", nil},

	{"join", "joins padded slices", func(s *sketch.Sketch) []ir.Val { return just(s.Times(halves(s), s.Floats(4, 4))) }, "concat matmul", nil},
	{"join", "keeps the signs of zeros that show", func(s *sketch.Sketch) []ir.Val { return just(halves(s)) }, "add add concat", nil},
	{"join", "leaves slices that overlap", func(s *sketch.Sketch) []ir.Val {
		return just(s.Add(s.Pad(s.Floats(3), 0, 0, 1), s.Pad(s.Floats(2), 0, 2, 0)))
	}, "concat concat add", nil},
	{"join", "sums equal rows first", scatteredInto(ir.Float32, 9), "add scatter_set gather scatter_add scatter_add", nil},
	{"join", "leaves a small table", scatteredInto(ir.Float32, 5), "scatter_add add", nil},
	{"join", "adds integers at once", scatteredInto(ir.Int32, 5), "scatter_add", nil},

	{"steps", "joins a long sum of thin products", thinProducts(8, ir.Gradient), strings.Repeat("permute ", 8) + "concat permute concat matmul add", nil},
	{"steps", "keeps micro-batches apart", thinProducts(8, ir.Forward), strings.TrimSpace(strings.Repeat("matmul add ", 8)), nil},
	{"steps", "rounds the parts of a concatenation", func(s *sketch.Sketch) []ir.Val {
		return just(s.Cast(s.Do(ir.Concat, s.Floats(4), s.Floats(4)), ir.BFloat16))
	}, "cast cast concat", nil},

	{"sample", "takes a few rows of the operands", func(s *sketch.Sketch) []ir.Val {
		x := s.Floats(4, 4, 3)
		rows := s.Reshape(s.Add(x, s.Spread(s.Floats(3), x)), ir.Dims(16, 3))
		return []ir.Val{rows, s.Do(ir.Gather, rows, s.Broadcast(s.Input(ir.Int32, 2, 1), ir.Dims(2, 3)))}
	}, "add gather slice add", nil},
	{"sample", "rounds a narrow constant", func(s *sketch.Sketch) []ir.Val {
		x := s.Mul(s.Floats(16, 3), s.Reshape(s.Float(s.Full(ir.BFloat16, ir.Dims(48), 0.3)), ir.Dims(16, 3)))
		return just(s.Do(ir.Gather, x, s.Broadcast(s.Input(ir.Int32, 2, 1), ir.Dims(2, 3))))
	}, "gather cast mul", nil},
	{"pick", "gathers from a reshape that needs a copy", func(s *sketch.Sketch) []ir.Val {
		rows := s.Reshape(s.Transpose(s.Floats(6, 8)), ir.Dims(16, 3))
		return []ir.Val{rows, s.Do(ir.Gather, s.Add(s.Floats(16, 3), rows), s.Broadcast(s.Input(ir.Int32, 2, 1), ir.Dims(2, 3)))}
	}, "permute gather gather add", nil},
	{"pick", "computes each slice", func(s *sketch.Sketch) []ir.Val {
		x := s.Do(ir.Sin, s.Floats(3, 6))
		return just(s.Mul(s.Slice(x, 1, 0, 3), s.Slice(x, 1, 3, 6)))
	}, "slice sin slice sin mul", nil},
	{"pick", "leaves slices that overlap", func(s *sketch.Sketch) []ir.Val {
		x := s.Do(ir.Sin, s.Floats(3, 6))
		return just(s.Mul(s.Slice(x, 1, 0, 4), s.Slice(x, 1, 2, 6)))
	}, "sin slice slice mul", nil},
	{"pick", "leaves what a product reads in place", func(s *sketch.Sketch) []ir.Val {
		x := s.Do(ir.Sin, s.Floats(3, 6))
		return just(s.Times(s.Slice(x, 1, 0, 3), s.Slice(x, 1, 3, 6)))
	}, "sin slice slice matmul", nil},
	{"pick", "draws with the channels last", func(s *sketch.Sketch) []ir.Val {
		places := s.Float(s.With(ir.Iota, ir.Attrs{Shape: ir.Dims(2, 3, 4)}))
		return just(s.Mul(s.Floats(2, 4, 3), s.TurnImage(s.Do(ir.Sin, places), ir.ChannelsLast)))
	}, "permute cast sin mul", nil},

	{"accumulate", "adds a product to a dying total", func(s *sketch.Sketch) []ir.Val {
		total := s.Floats(4, 4)
		s.Update(total, s.Add(total, s.Times(s.Floats(4, 4), s.Floats(4, 4))))
		return nil
	}, "matmul", nil},
	{"accumulate", "leaves a total that lasts", func(s *sketch.Sketch) []ir.Val {
		return just(s.Add(s.Floats(4, 4), s.Times(s.Floats(4, 4), s.Floats(4, 4))))
	}, "matmul add", nil},

	{"chunk", "takes half the rows at a time", logitsAnd(func(s *sketch.Sketch, logits ir.Val) []ir.Val {
		return just(s.Reduce(ir.ReduceMax, logits, 0, 1))
	}), "slice matmul softmax slice gather reduce_max slice matmul softmax slice gather reduce_max max concat", twoChunks},
	{"chunk", "leaves logits that are returned", logitsAnd(func(_ *sketch.Sketch, logits ir.Val) []ir.Val { return just(logits) }),
		"matmul softmax gather", twoChunks},

	{"fold", "has a deep product start from a thin one", adapted(1, func(s *sketch.Sketch, deep, thin ir.Val) ir.Val {
		return s.Add(s.Add(deep, s.Input(ir.BFloat16, 4, 4)), thin)
	}), "matmul matmul add", nil},
	{"fold", "moves a scalar into the thin product", adapted(1, func(s *sketch.Sketch, deep, thin ir.Val) ir.Val {
		return s.Add(s.Float(deep), s.Float(s.Mul(thin, s.Spread(s.Input(ir.BFloat16), thin))))
	}), "mul matmul matmul cast", nil},
	{"fold", "chains thin products", adapted(1, func(s *sketch.Sketch, deep, thin ir.Val) ir.Val {
		return s.Add(deep, s.Add(s.Pad(narrowProduct(s, 1, 3), 1, 1, 0), s.Add(thin, narrowProduct(s, 1, 4))))
	}), "matmul matmul concat matmul matmul add", nil},
	{"fold", "leaves products of like depth", adapted(2, func(s *sketch.Sketch, deep, thin ir.Val) ir.Val {
		return s.Add(deep, thin)
	}), "matmul matmul add", nil},
	{"fold", "leaves a product that is read again", adapted(1, func(s *sketch.Sketch, deep, thin ir.Val) ir.Val {
		return s.Mul(s.Add(deep, thin), deep)
	}), "matmul matmul add mul", nil},

	{"decompose", "replaces a composite", func(s *sketch.Sketch) []ir.Val { return just(s.Do(ir.Sigmoid, s.Floats(4))) }, "neg exp add div", nil},
	{"decompose", "keeps one that has a kernel", attention, "attention", nil},
	{"decompose", "splits a long sum", func(s *sketch.Sketch) []ir.Val { return just(s.ReduceLast(ir.Sum, s.Floats(1024))) }, "sum sum",
		func(_ *ir.Graph, opts *Options) { opts.Target.RowLength = 128 }},

	{"align", "pads a layer's concatenated input once, for all three products", func(s *sketch.Sketch) []ir.Val {
		narrow := func(dims ...int) ir.Val { return s.Cast(s.Floats(dims...), ir.BFloat16) }
		x, w := s.With(ir.Concat, ir.Attrs{Axis: 1}, narrow(5, 3), narrow(5, 8)), narrow(8, 11)
		y := s.MatMul(x, w, true, ir.BFloat16)
		return []ir.Val{s.MatMul(y, w, false, ir.BFloat16), s.With(ir.MatMul, ir.Attrs{DType: ir.Float32}, s.Transpose(y), x, s.Floats(8, 11))}
	}, "cast cast cast concat concat permute matmul matmul slice permute matmul slice add", alignsAll},
	{"align", "makes a turned product of a batch the way that it is read", func(s *sketch.Sketch) []ir.Val {
		q, scores := s.Cast(s.Floats(2, 5, 8), ir.BFloat16), s.Cast(s.Floats(2, 5, 7), ir.BFloat16)
		return just(s.Transpose(s.MatMul(s.Transpose(q), scores, false, ir.BFloat16)))
	}, "cast cast concat permute matmul slice", alignsAll},

	{"stream", "cuts a scatter of gathered rows", func(s *sketch.Sketch) []ir.Val {
		places := s.Do(ir.And, s.Indices(ir.Dims(8, 2), 0), s.Full(ir.Int32, ir.Dims(8, 2), 1))
		return just(s.Do(ir.ScatterAdd, s.Floats(3, 2), places, s.Do(ir.Gather, s.Floats(2, 2), places)))
	}, "and" + strings.Repeat(" slice slice gather scatter_add", 8), func(_ *ir.Graph, opts *Options) {
		opts.Target.CacheBytes, opts.Target.LoopsScatter = 8, false
	}},

	{"parts", "reads a part where it is stored anyway", func(s *sketch.Sketch) []ir.Val {
		part, w := s.Do(ir.Sin, s.Floats(2, 4)), s.Floats(7, 2)
		joined := s.With(ir.Concat, ir.Attrs{Axis: 1}, s.Floats(2, 3), part)
		return []ir.Val{s.Times(joined, w), s.Times(w, part)}
	}, "sin concat matmul slice matmul", nil},

	{"shed", "has a thin product wait for its operand", savedForProduct(1, true), "matmul sin matmul cos sin matmul", nil},
	{"shed", "leaves a wide product", savedForProduct(2, true), "matmul sin matmul matmul cos", nil},
	{"shed", "saves nothing else instead", savedForProduct(1, false), "matmul sin matmul matmul cos", nil},

	{"overlap", "gathers a layer ahead", gatheredLayers(false), "all_gather all_gather matmul all_gather matmul matmul",
		func(_ *ir.Graph, opts *Options) { opts.Prefetch = 1 }},
	{"overlap", "puts off the use of a reduction", func(s *sketch.Sketch) []ir.Val {
		x := s.Floats(4, 4)
		return []ir.Val{s.Do(ir.Sin, s.Among(ir.AllReduce, ir.ReduceGrads, x)), s.Times(x, x)}
	}, "all_reduce matmul sin", nil},

	{"split", "computes the columns that travel together", func(s *sketch.Sketch) []ir.Val {
		terms := s.Add(s.Times(s.Floats(4, 3), s.Floats(3, 6)), s.Floats(4, 6))
		return []ir.Val{moved(s, ir.ReduceScatter, s.Slice(terms, 1, 0, 4)), moved(s, ir.ReduceScatter, s.Slice(terms, 1, 4, 6))}
	}, "slice matmul slice add reduce_scatter slice matmul slice add reduce_scatter", nil},
	{"split", "leaves a product that is needed whole", func(s *sketch.Sketch) []ir.Val {
		terms := s.Times(s.Floats(4, 3), s.Floats(3, 6))
		return []ir.Val{moved(s, ir.ReduceScatter, s.Slice(terms, 1, 0, 4)), terms}
	}, "matmul slice reduce_scatter", nil},

	{"hide", "puts off the product that can wait", func(s *sketch.Sketch) []ir.Val {
		x := s.Floats(4, 4)
		needed, spare := s.Times(x, x), s.Do(ir.Cos, s.Times(x, s.Floats(4, 4)))
		return []ir.Val{s.Do(ir.Sin, moved(s, ir.ReduceScatter, needed)), spare}
	}, "matmul reduce_scatter matmul cos sin", nil},

	{"rematerialise", "repeats what reads no more", func(s *sketch.Sketch) []ir.Val {
		x := s.Floats(8, 8)
		y := s.Do(ir.Sin, x)
		return just(s.Mul(s.Times(s.Do(ir.Cos, y), x), y))
	}, "sin cos matmul sin mul", nil},
	{"rematerialise", "stores what reads two", func(s *sketch.Sketch) []ir.Val {
		y := s.Add(s.Floats(8, 8), s.Floats(8, 8))
		return just(s.Mul(s.Times(s.Do(ir.Cos, y), s.Floats(8, 8)), y))
	}, "add cos matmul mul", nil},

	{"delay", "gathers at the last", gatheredLayers(true), "all_gather matmul all_gather matmul all_gather matmul",
		func(_ *ir.Graph, opts *Options) { opts.choice.lateGathers = true }},

	{"recompute", "repeats a dropped value and what was never saved", func(s *sketch.Sketch) []ir.Val {
		x := s.Floats(4, 4)
		saved := s.Do(ir.Tanh, s.Times(x, x))
		y := s.Times(saved, x)
		s.Phase = ir.Gradient
		return just(s.Mul(y, saved))
	}, "matmul tanh matmul matmul tanh mul", func(g *ir.Graph, opts *Options) { opts.choice.dropped = g.Nodes[2].Out }},

	{"settle", "copies what strides cannot reshape", func(s *sketch.Sketch) []ir.Val {
		return just(s.Do(ir.Sin, s.Reshape(s.Transpose(s.Floats(3, 4)), ir.Dims(12))))
	}, "permute cast sin", nil},
	{"settle", "copies a scattered bias before it is stretched", func(s *sketch.Sketch) []ir.Val {
		return just(s.Do(ir.Sin, s.Broadcast(s.Transpose(s.Floats(64, 64)), ir.Dims(4, 64, 64))))
	}, "permute cast barrier sin", func(_ *ir.Graph, opts *Options) { opts.Target.FarStride = 8 }},
	{"settle", "copies all parts but a product", func(s *sketch.Sketch) []ir.Val {
		x := s.Floats(4, 4)
		return just(s.Do(ir.Concat, s.Times(x, x), x))
	}, "matmul cast concat", nil},
	{"settle", "gives each output memory of its own", func(s *sketch.Sketch) []ir.Val {
		x := s.Floats(4)
		y := s.Do(ir.Sin, x)
		return []ir.Val{x, y, y}
	}, "cast sin cast", nil},
}

// evaluate computes a graph's outputs by the reference. An integer input suits any axis of 3 or more as an index.
func evaluate(g *ir.Graph) (outputs []float64) {
	arrays := map[*ir.Value]*ir.Array{}
	for _, n := range g.Nodes {
		if n.Op == ir.Input {
			arrays[n.Out[0]] = ref.Draw(rand.New(rand.NewPCG(uint64(n.Attrs.Input), 1)), ir.Draw{Type: n.Out[0].Of, High: 3})
			continue
		}
		var in []*ir.Array
		for _, v := range n.In {
			in = append(in, arrays[v])
		}
		op, attrs := n.Op, n.Attrs
		switch op { // as if the other rank had the same, or nothing to add
		case ir.AllGather:
			op, attrs, in = ir.Concat, ir.Attrs{}, append(in, in[0])
		case ir.ReduceScatter:
			op, attrs = ir.Slice, ir.Attrs{End: n.Out[0].Of.Dim(0)}
		case ir.AllReduce:
			op = ir.Barrier
		}
		for i, result := range ref.Apply(op, attrs, in...) {
			arrays[n.Out[i]] = result
		}
	}
	for _, out := range g.Outputs {
		outputs = append(outputs, arrays[out.Value].Data...)
	}
	return outputs
}

func isNear(x, y float64) bool { return math.Abs(x-y) <= 1e-12*(1+math.Abs(y)) }

func alignsAll(_ *ir.Graph, opts *Options) { opts.Target.AlignedFrom = 1 }

func TestEachPassOnSmallGraphs(t *testing.T) {
	for _, c := range passCases {
		t.Run(c.pass+" "+c.name, func(t *testing.T) {
			g, opts := sketch.Of(c.build), &Options{Target: cpu.Target()}
			if c.choose != nil {
				c.choose(g, opts)
			}
			before := g.String()
			after := graphPasses[slices.IndexFunc(graphPasses, func(p graphPass) bool { return p.name == c.pass })].run(g, opts)
			if err := after.Verify(); err != nil {
				t.Fatal(err)
			}
			if got := sketch.Ops(after.Nodes); got != c.want {
				t.Errorf("got %q, want %q", got, c.want)
			}
			same := isNear
			if c.pass == "fold" { // which rounds to bfloat16 in other places
				same = func(x, y float64) bool { return math.Abs(x-y) <= math.Abs(y)/128 }
			}
			if g.String() != before || !slices.EqualFunc(evaluate(after), evaluate(g), same) {
				t.Errorf("the pass has changed the results or the old graph\n%s", after)
			}
		})
	}
}

func TestTheTargetSaysWhichCompositesStay(t *testing.T) {
	compile := func(g *ir.Graph, hasKernel bool) (*Result, error) {
		target := cpu.Target()
		target.HasKernel = func(ir.Op, *ir.Attrs, []*ir.Type) bool { return hasKernel }
		return Compile(g, Options{Target: target})
	}
	g := sketch.Of(attention)
	result, err := compile(g, false)
	if err != nil || strings.Contains(sketch.Ops(result.Graph.Nodes), "attention") || !slices.EqualFunc(evaluate(result.Graph), evaluate(g), isNear) {
		t.Errorf("attention with no kernel gives %v and %v", result, err)
	}
	g = sketch.Of(func(s *sketch.Sketch) []ir.Val { return just(s.Do(ir.Sigmoid, s.Floats(4))) })
	for op, want := range map[ir.Op]string{ir.Sigmoid: "no kernel is known for sigmoid", 255: "unknown op"} {
		g.Nodes[1].Op = op
		if _, err := compile(g, true); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestProfileFindsItsPeak(t *testing.T) {
	random, bytes := rand.New(rand.NewPCG(5, 6)), slices.Repeat([]int64{1000}, 37)
	p := newProfile(bytes)
	for range 200 {
		first, last, change := random.IntN(37), random.IntN(37), random.Int64N(9)-4
		p.add(first, last, change)
		for i := first; i <= last; i++ {
			bytes[i] += change
		}
		if at, peak := p.peak(); peak != slices.Max(bytes) || at != slices.Index(bytes, peak) {
			t.Fatalf("the peak of %v is not %d at %d", bytes, peak, at)
		}
	}
}
