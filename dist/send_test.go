package dist_test

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/dist"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
	"github.com/sherd-ml/sherd/nn"
)

func differ(what string, got, want []float32) error {
	if !slices.Equal(got, want) {
		return fmt.Errorf("%s is %v, want %v", what, got[:min(len(got), 24)], want[:min(len(want), 24)])
	}
	return nil
}

// checkRows moves rows whose first column names their rank and place. Some shares are empty, and wide ones take many rounds.
// The loss is half the squares of all that arrives, so a row's gradient is the row, times the ranks that got it.
func checkRows(s *sherd.Session, g *dist.Group, width int) (err error) {
	const bound = 16
	rowsOf := func(rank, first, count int, times float32) (rows []float32) {
		for i := range count {
			rows = append(rows, slices.Repeat([]float32{times * float32(100*rank+first+i+1)}, width)...)
		}
		return rows
	}
	for _, compiled := range []bool{false, true} {
		r := &runner{s: s}
		s.ResetStats()
		for step := range 2 {
			count, length := func(from, to int) int { return (2*from + to + step) % 4 }, func(rank int) int { return 13 + (rank+step)%3 }
			var counts []int32
			var want, wantAll []float32
			sent := 0
			for other := range g.Size() {
				first := 0
				for before := range g.Rank() {
					first += count(other, before)
				}
				counts, sent = append(counts, int32(count(g.Rank(), other))), sent+count(g.Rank(), other)
				want, wantAll = append(want, rowsOf(other, first, count(other, g.Rank()), 1)...), append(wantAll, rowsOf(other, 0, length(other), 1)...)
			}
			var y, all, grad, allGrad *sherd.Tensor
			r.run(compiled, "", func() {
				own := sherd.FromRows(s.Rows(length(g.Rank()), bound), rowsOf(g.Rank(), 0, length(g.Rank()), 1), width)
				x, z := own.RequireGrad(), own.RequireGrad()
				y, _ = g.AllToAllRows(x, sherd.From(s, counts), bound)
				all, _ = g.AllGatherRows(z)
				y.Keep().Square().Sum().Add(all.Keep().Square().Sum()).MulScalar(0.5).Backward()
				grad, allGrad = x.Grad().Keep(), z.Grad().Keep()
			}, sherd.FullGraph())
			padded := func(x []float32, rows int) []float32 { return append(x, make([]float32, rows*width-len(x))...) }
			err = errors.Join(err, differ("what came", y.Floats(), padded(want, bound)), differ("what was gathered", all.Floats(), wantAll),
				differ("the gradient", grad.Floats(), padded(rowsOf(g.Rank(), 0, sent, 1), length(g.Rank()))),
				differ("the gather's gradient", allGrad.Floats(), rowsOf(g.Rank(), 0, length(g.Rank()), float32(g.Size()))))
		}
		if graphs := s.Stats().Graphs; compiled && graphs != 1 {
			err = errors.Join(err, fmt.Errorf("two steps compiled %d graphs", graphs))
		}
	}
	return err
}

// checkSend has each rank double what it gets, and pass it on.
func checkSend(s *sherd.Session, g *dist.Group) (err error) {
	for _, compiled := range []bool{false, true} {
		var x, grad *sherd.Tensor
		rank, last := g.Rank(), g.Size()-1
		(&runner{s: s}).run(compiled, "", func() {
			x = sherd.From(s, []float32{1, 2}).RequireGrad()
			if rank > 0 {
				x = g.Receive(x, rank-1)
			}
			y := x.Keep().OnGrad(func(dx *sherd.Tensor) *sherd.Tensor { grad = dx.Keep(); return nil }).MulScalar(2)
			if rank < last {
				y = g.Send(y, rank+1)
			}
			y.Sum().Backward()
		}, sherd.FullGraph())
		err = errors.Join(err, differ("what came", x.Floats(), []float32{float32(int(1) << rank), float32(int(2) << rank)}),
			differ("its gradient", grad.Floats(), slices.Repeat([]float32{float32(int(2) << (last - rank))}, 2)))
	}
	return err
}

// Each rank's count varies. Their total does too where the columns are filled up, as docs/dynamic-shapes.md shows.
func TestScoresAgainstGatheredRowsCompileOnce(t *testing.T) {
	testkit.Must(t, dist.Local(2, sherd.Options{}, func(s *sherd.Session, world *dist.Group) (err error) {
		for filled, splits := range [][][2]int{{{2, 5}, {4, 3}}, {{2, 3}, {4, 5}}} {
			r := &runner{s: s}
			s.ResetStats()
			for _, split := range splits {
				var grads [2]*sherd.Tensor
				count, data := split[world.Rank()], []float32{.1, .9, -.4, .3, .7, -.2, .5, .6, -.8, .2, .4}[world.Rank():]
				for compiled := range grads {
					r.run(compiled == 1, "", func() {
						x := sherd.FromRows(s.Rows(count, 6), data[:2*count], 2).RequireGrad()
						all, _ := world.AllGatherRows(x)
						var scores *sherd.Tensor
						if filled*compiled == 1 {
							column, last := sherd.Arange(s, 12), sherd.From(s, []int32{int32(all.Dim(0) - 1)})
							scores = sherd.Where(column.LessEqual(last), nn.Project(x, all.Take(0, column.Minimum(last))), sherd.Scalar(s, math.Inf(-1)))
						} else {
							scores = nn.Project(x, all)
						}
						nn.CrossEntropies(scores, x.ArgMax(1)).Sum().Backward()
						grads[compiled] = x.Grad().Keep()
					})
				}
				testkit.Close(t, "the gradient", grads[1].Floats(), grads[0].Floats(), 1e-5)
			}
			if graphs := s.Stats().Graphs; graphs != 1 {
				err = errors.Join(err, fmt.Errorf("the counts %v compiled %d graphs", splits, graphs))
			}
		}
		return err
	}))
}

func TestUnequalRowsAndMessages(t *testing.T) {
	for _, ranks := range []int{1, 3} {
		testkit.Must(t, dist.Local(ranks, sherd.Options{}, func(s *sherd.Session, world *dist.Group) error {
			shared := must(world.Subgroup([]int{0, 1, 2}[:ranks], "shm"))
			return errors.Join(checkRows(s, world, 3), checkRows(s, shared, 20_001), checkSend(s, world), checkSend(s, shared), shared.Close())
		}))
	}
}

func TestBadTransfersEndTheJobWithTheirCause(t *testing.T) {
	var jobs sync.WaitGroup // each waits a moment for a better account of its error
	defer jobs.Wait()
	for want, use := range map[string]func(x *sherd.Tensor, g *dist.Group){
		"receives 2 rows, as [1 1], but the tensor has only 1": func(x *sherd.Tensor, g *dist.Group) {
			g.AllToAllRows(x, sherd.From(x.Session(), []int32{1, 1}), 1)
		},
		"sends 3 rows": func(x *sherd.Tensor, g *dist.Group) { g.AllToAllRows(x, sherd.From(x.Session(), []int32{1, 2}), 9) },
		"is negative":  func(x *sherd.Tensor, g *dist.Group) { g.AllToAllRows(x, sherd.From(x.Session(), []int32{-1, 2}), 9) },
		"rank 1 runs all_to_all_rows of rows of [1]": func(x *sherd.Tensor, g *dist.Group) {
			g.AllGatherRows(x.Reshape([][]int{{2}, {2, 1}}[g.Rank()]...))
		},
		"ranks 0 and 1 disagree": func(x *sherd.Tensor, g *dist.Group) { g.Send(x, 1-g.Rank()) },
		"a message [2] with a gradient": func(x *sherd.Tensor, g *dist.Group) {
			[]func(*sherd.Tensor, int) *sherd.Tensor{g.Send, g.Receive}[g.Rank()]([]*sherd.Tensor{x.RequireGrad(), x}[g.Rank()], 1-g.Rank())
		},
		"rank 0 closed while rank 1 still waits": func(x *sherd.Tensor, g *dist.Group) {
			if g.Rank() == 0 {
				g.Send(x, 1)
				return
			}
			g.Receive(g.Receive(x, 0), 0)
		},
		"is not another rank": func(x *sherd.Tensor, g *dist.Group) { g.Send(x, g.Rank()) },
	} {
		jobs.Go(func() {
			wantError(t, job(2, sherd.Options{}, func(s *sherd.Session, world *dist.Group) { use(sherd.Ones(s, sherd.Float32, 2), world) }), want)
		})
	}
}
