package vision

import (
	"fmt"
	"image"
	"image/color"
	"io"
	"io/fs"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/disintegration/imaging"
	"golang.org/x/image/draw"
	_ "golang.org/x/image/webp" // imaging registers the other formats
)

// images are numbered pictures, each of a class.
type images struct {
	classes []string
	count   int
	get     func(i int, random *rand.Rand) (picture image.Image, class int, err error)
}

// madeImages are noisy patterns, at random phases and in random colours.
func madeImages() images {
	const side = 40
	patterns := []func(x, y float64) float64{
		func(_, y float64) float64 { return math.Sin(y) },
		func(x, _ float64) float64 { return math.Sin(x) },
		func(x, y float64) float64 { return math.Sin(x) * math.Sin(y) },
	}
	return images{[]string{"rows", "columns", "checks"}, 1024, func(i int, random *rand.Rand) (image.Image, int, error) {
		picture, class := image.NewRGBA(image.Rect(0, 0, side, side)), i%len(patterns)
		pitch, phase, tint := 0.5+0.5*random.Float64(), 9*random.Float64(), [3]float64{random.Float64(), random.Float64(), random.Float64()}
		for at := range side * side {
			level := patterns[class](pitch*float64(at%side)+phase, pitch*float64(at/side)+phase)
			shade := func(c int) uint8 { return uint8(96 + (30+60*tint[c])*level + 64*random.Float64()) }
			picture.SetRGBA(at%side, at/side, color.RGBA{shade(0), shade(1), shade(2), 255})
		}
		return picture, class, nil
	}}
}

var (
	extensions = []string{".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".gif", ".bmp", ".tif", ".tiff", ".webp"}
	// To pass these over would silently leave out a part of the data.
	unreadable = []string{".heic", ".heif", ".avif", ".jxl", ".jp2", ".ppm", ".pgm", ".dng", ".dcm"}
	splitName  = regexp.MustCompile(`(?i)(^|[^a-z])(train|training|val|valid|validation|eval|dev|test|testing)(set|data)?($|[^a-z])`)
)

// folderImages has a class for each folder within root, in the order of their names. It leaves out hidden files, and those
// whose extensions are no images'.
func folderImages(root string) (all images, err error) {
	entries, err := os.ReadDir(root)
	if err != nil {
		return all, err
	}
	var paths []string
	var classes []int
	for _, entry := range entries {
		folder, before := filepath.Join(root, entry.Name()), len(paths)
		if !isFolder(folder) || entry.Name()[0] == '.' || entry.Name() == "__MACOSX" {
			continue
		}
		err := fs.WalkDir(os.DirFS(folder), ".", func(name string, file fs.DirEntry, err error) error {
			switch extension := strings.ToLower(filepath.Ext(name)); {
			case strings.Contains("/"+name, "/."):
			case err == nil && file.Type() == fs.ModeSymlink && isFolder(filepath.Join(folder, name)):
				return fmt.Errorf("%q is a link to a folder, which only a class itself may be; link its images instead", name)
			case slices.Contains(unreadable, extension):
				return fmt.Errorf("%q is an image that cannot be read; convert it to one of %v", name, extensions)
			case slices.Contains(extensions, extension):
				paths, classes = append(paths, filepath.Join(folder, name)), append(classes, len(all.classes))
			}
			return err
		})
		if err != nil {
			return all, fmt.Errorf("%q: %w", folder, err)
		}
		if len(paths) == before {
			return all, fmt.Errorf("the class %q has no file that ends in one of %v", folder, extensions)
		}
		all.classes = append(all.classes, entry.Name())
	}
	splits := slices.DeleteFunc(slices.Clone(all.classes), func(name string) bool { return !splitName.MatchString(name) })
	if len(splits) >= 2 && 2*len(splits) >= len(all.classes) {
		return all, fmt.Errorf("the folders %q in %q seem to be splits of the data, not classes; give the one to train on", splits, root)
	}
	if len(all.classes) < 2 {
		return all, fmt.Errorf("%q must have a folder of images for each of two classes or more, but has %q", root, all.classes)
	}
	all.count, all.get = len(paths), func(i int, _ *rand.Rand) (image.Image, int, error) {
		picture, err := decode(paths[i])
		if err != nil {
			return nil, 0, fmt.Errorf("%q: %w", paths[i], err)
		}
		return picture, classes[i], nil
	}
	return all, nil
}

func isFolder(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}

func decode(path string) (image.Image, error) {
	const mostPixels = 1 << 28
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	size, _, err := image.DecodeConfig(file)
	if err != nil {
		return nil, err
	}
	if pixels := int64(size.Width) * int64(size.Height); pixels < 1 || pixels > mostPixels {
		return nil, fmt.Errorf("the image is %d by %d, but must have from 1 to 2^28 pixels", size.Width, size.Height)
	}
	if _, err := file.Seek(0, io.SeekStart); err != nil {
		return nil, err
	}
	return imaging.Decode(file, imaging.AutoOrientation(true)) // a camera stores its photos as the sensor lay
}

// item is an image as a network takes it, pixel by pixel.
type item struct {
	pixels []float32
	class  int
}

// loaderFor takes a random square of each picture, with most of its shorter side. What is transparent becomes white.
func (all images) loaderFor(n *Network) func(i int, random *rand.Rand) (item, error) {
	return func(i int, random *rand.Rand) (item, error) {
		picture, class, err := all.get(i, random)
		if err != nil {
			return item{}, err
		}
		whole := picture.Bounds()
		side := min(whole.Dx(), whole.Dy())
		side -= random.IntN(side/4 + 1)
		corner := whole.Min.Add(image.Pt(random.IntN(whole.Dx()-side+1), random.IntN(whole.Dy()-side+1)))
		square := image.NewRGBA(image.Rect(0, 0, n.Side, n.Side))
		draw.Draw(square, square.Rect, image.White, image.Point{}, draw.Src)
		draw.BiLinear.Scale(square, square.Rect, picture, image.Rectangle{corner, corner.Add(image.Pt(side, side))}, draw.Over, nil)
		pixels := make([]float32, 0, 3*n.Side*n.Side)
		for pixel := range slices.Chunk(square.Pix, 4) {
			for c, level := range pixel[:3] {
				pixels = append(pixels, (float32(level)/255-n.Mean[c])/n.Deviation[c])
			}
		}
		return item{pixels, class}, nil
	}
}
