# `make` builds the optimized program; `make check` compares it with the original.
POLYOPT ?= polyopt
CFLAGS ?= -O3 -march=native -fopenmp -fno-math-errno -fno-trapping-math
LDLIBS = -lm

heat: main.o diffuse.opt.o spread.o
	$(CC) $(CFLAGS) $^ -o $@ $(LDLIBS)

heat-original: main.o diffuse.o spread.o
	$(CC) $(CFLAGS) $^ -o $@ $(LDLIBS)

# Optimize a C source file.
%.opt.c: %.c diffuse.h
	$(POLYOPT) opt $< $(CPPFLAGS) -o $@

# Export a Python function as C.
spread.c: analysis.py
	$(POLYOPT) export analysis.py:spread 'f64[ROWS,COLUMNS]' -o $@
spread.h: spread.c

main.o: spread.h diffuse.h

check: heat heat-original
	./heat > heat.txt
	./heat-original | cmp - heat.txt
	@echo "the optimized program agrees with the original"

clean:
	$(RM) heat heat-original heat.txt *.o *.opt.c spread.c spread.h

.PHONY: check clean
.DELETE_ON_ERROR:
.SECONDARY:
