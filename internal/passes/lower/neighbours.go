package lower

import "github.com/sherd-ml/sherd/internal/plan"

// bringToLoops puts off a product until just before the loop that reads it, where the target then runs the two as one. In a backward
// pass the gradient of a weight lies between them.
func (p *program) bringToLoops() {
	const farthest = 2
	isProduct := func(s *step) bool {
		_, is := s.kernel.(*plan.MatMul)
		return is
	}
	for i := 0; i < len(p.steps) && p.target.Feeds != nil; i++ {
		product, next := p.steps[i], i+1
		if !isProduct(product) {
			continue
		}
		for next < min(i+1+farthest, len(p.steps)) && isProduct(p.steps[next]) && !product.feeds(p.steps[next]) && !p.steps[next].feeds(product) {
			next++
		}
		if next == i+1 || next == len(p.steps) {
			continue
		}
		loop, before := p.steps[next], p.steps[next-1]
		joins := func(s *step) bool { return s.feeds(loop) && p.target.Feeds(s.kernel, loop.kernel) }
		if joins(product) && !joins(before) {
			copy(p.steps[i:], p.steps[i+1:next])
			p.steps[next-1], i = product, next
		}
	}
}
