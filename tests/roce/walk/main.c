/* Connects to itself through whichever librdmacm it is given, and prints what that does.
 *
 *   walk IPV4 IPV6 both|ibcm|SCENE
 */
#include "walk.h"
#include <sys/wait.h>

const char *own, *own6;
Channel *clients, *servers;
unsigned char pattern[255];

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

static int by_name(const void *one, const void *other)
{
    return strcmp(((struct scene *)one)->name, ((struct scene *)other)->name);
}

static bool succeeds(const struct scene *scene)
{
    int status;
    printf("== %s\n", scene->name);
    if (fork() == 0) {
        alarm(2 * TIMEOUT / 1000);
        if (scene->audience == BOTH)
            MUST(!(clients = rdma_create_event_channel()) || !(servers = rdma_create_event_channel()));
        scene->play();
        exit(0);
    }
    MUST(wait(&status) < 0);
    if (status)
        printf("ended with status %#x\n", status);
    return status == 0;
}

int main(int count, char **arguments)
{
    if (count != 4)
        errx(2, "give this host's two addresses, and both, ibcm or a scene");
    own = arguments[1], own6 = arguments[2];
    setlinebuf(stdout);
    for (size_t place = 0; place < sizeof pattern; place++)
        pattern[place] = place + 1;
    qsort(scenes, scene_count, sizeof *scenes, by_name);

    int played = 0, failed = 0;
    for (struct scene *scene = scenes; scene < scenes + scene_count; scene++) {
        const char *group = (const char *[]){ "both", "ibcm", "" }[scene->audience];
        if (!strcmp(arguments[3], group) || !strcmp(arguments[3], scene->name))
            played++, failed += !succeeds(scene);
    }
    return failed || !played;
}
