package planner

import "slices"

// Reader calls read with the planner's read lock held. The next update waits for read, which must
// be brief and must not modify the planner. It returns an error, without calling read, before the first plan.
type Reader func(read func(*Planner)) error

// readBatchSize is the number of Services read per lock acquisition.
const readBatchSize = 64

// ForEachService calls read for each of items. It releases the lock between batches, so that an update never waits long.
func ForEachService[T any](reader Reader, items []T, read func(*Planner, T)) error {
	for batch := range slices.Chunk(items, readBatchSize) {
		err := reader(func(p *Planner) {
			for _, item := range batch {
				read(p, item)
			}
		})
		if err != nil {
			return err
		}
	}
	return nil
}
