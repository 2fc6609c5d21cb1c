/* Checks the rules of verbs on whichever libibverbs it is given.
 *
 *   verbs any|soft|SCENE    "soft" plays every scene */
#include "verbs.h"

static struct scene {
    const char *name;
    enum audience audience;
    void (*play)(void);
} scenes[100];
static size_t scene_count;

void add_scene(const char *name, enum audience audience, void (*play)(void))
{
    scenes[scene_count++] = (struct scene){ name, audience, play };
}

int main(int count, char **arguments)
{
    if (count != 2)
        errx(2, "give any, soft or a scene");
    setlinebuf(stdout);
    int played = 0, failed = 0;
    for (struct scene *scene = scenes; scene < scenes + scene_count; scene++) {
        bool is_in_group = !strcmp(arguments[1], "soft") || (!strcmp(arguments[1], "any") && scene->audience == ANY);
        if (!is_in_group && strcmp(arguments[1], scene->name))
            continue;
        if (fork() == 0)
            alarm(60), scene->play(), exit(0);
        int status;
        CHECK(wait(&status) > 0);
        printf("%s: %s\n", scene->name, status ? "FAILED" : "ok");
        played++, failed += !!status;
    }
    return failed || !played;
}
